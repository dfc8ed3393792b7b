"""When the job ends, and when the run must begin to stop."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from rhapsody.errors import RhapsodyError, SpecError
from rhapsody.messages.base import Message
from rhapsody.messages.control import Notice, Stop, TimeLeft
from rhapsody.slurm.job import Span, ask_span, job_id, read_span
from rhapsody.specs.units import format_duration, parse_duration

LEAD = "RHAPSODY_WALLTIME_LEAD"
_LEAD_SECONDS, _LEAD_SHARE, _MOST_LEAD_SHARE = 120.0, 0.15, 0.5
_CLOSING_SECONDS, _CLOSING_SHARE = 20.0, 0.4
"""Of the time left, what is kept for ending processes and leaving the job."""
_KILL_WAIT_SECONDS = 30.0
"""Slurm's default, from SIGTERM to SIGKILL."""
_EARLY_SECONDS = 60.0
"""How early Slurm's `--signal` can come."""
_PATIENCE_SECONDS = 3.0
_ANSWER_SECONDS = 5.0
"""The last question goes out this long before the stop, which does not wait for the answer."""


class Clock:
    def __init__(self, poll_seconds: float, post: Callable[[Message], None], say: Callable[[Notice], None]) -> None:
        self._poll_seconds, self._post, self._say = poll_seconds, post, say
        self._job = job_id(os.environ)
        self._wanted_lead = _wanted_lead()
        self._end = self._limit = inf
        """The end is on the monotonic clock."""
        self._lead = 0.0
        self._asked = -inf
        self._confirmed = self._told = False
        if span := read_span(os.environ, time.time()):
            self._learn(span)
        elif self._job:
            post(TimeLeft(None))
            self._ask()

    def due(self, now: float) -> Stop | None:
        left = self._end - now
        if left <= self._lead + _ANSWER_SECONDS and not self._confirmed:
            self._confirmed = True
            if self._job and now - self._asked >= self._poll_seconds:
                self._ask()
        # A session can begin after the end that the job's variables name, if the limit was raised.
        if left > self._lead or (not self._told and now - self._asked < _ANSWER_SECONDS):
            return None
        seconds = _usable(left)
        return Stop(f"the job's walltime ends in {format_duration(max(left, 0))}", seconds, seconds)

    def at_signal(self, name: str, now: float) -> Stop:
        left = self._end - now
        if name == "SIGTERM":
            left = min(left, _KILL_WAIT_SECONDS) if left > 0 else _KILL_WAIT_SECONDS
        seconds = _usable(left)
        is_warning = name != "SIGTERM" and left <= self._lead + _EARLY_SECONDS
        return Stop(f"the run got {name}", seconds if is_warning else min(_PATIENCE_SECONDS, seconds), seconds)

    def left(self, now: float) -> float:
        return self._end - now

    def _ask(self) -> None:
        def ask(job: str) -> None:
            answer: Span | RhapsodyError
            try:
                answer = ask_span(job)
            except RhapsodyError as error:
                answer = error
            with suppress(RuntimeError):  # the loop is closed
                loop.call_soon_threadsafe(self._on_answer, answer)

        loop = asyncio.get_running_loop()
        self._asked, self._told = time.monotonic(), False
        threading.Thread(target=ask, args=(self._job,), name="squeue", daemon=True).start()

    def _on_answer(self, answer: Span | RhapsodyError) -> None:
        self._told = True
        if isinstance(answer, Span):
            self._learn(answer)
        elif self._end == inf:
            self._say(Notice(f"{answer}. The job's end is not known, so only a signal will stop this run in time"))
            self._post(TimeLeft(inf))

    def _learn(self, span: Span) -> None:
        now = time.monotonic()
        end, self._limit = now + span.end - time.time(), span.end - span.start
        self._confirmed = self._confirmed and end < self._end + 1
        self._end = end
        if self._wanted_lead is None:
            self._lead = min(_LEAD_SECONDS, _LEAD_SHARE * self._limit)
        else:
            self._lead = min(self._wanted_lead, _MOST_LEAD_SHARE * self._limit)
        closing = self._lead - _usable(self._lead)
        self._post(TimeLeft(end - now - closing, self._limit - closing))


def _usable(left: float) -> float:
    return max(0.0, left - min(_CLOSING_SECONDS, _CLOSING_SHARE * left))


def _wanted_lead() -> float | None:
    try:
        return parse_duration(text) if (text := os.environ.get(LEAD)) else None
    except ValueError as error:
        raise SpecError(f"{LEAD}: {error}") from None
