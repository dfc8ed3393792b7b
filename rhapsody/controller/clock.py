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
from rhapsody.messages.control import JobSpan, Notice, Stop, TimeLeft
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
"""What a task that cannot be told to stop gets, after a signal that is not a warning of the job's end."""


class Clock:
    def __init__(self, poll_seconds: float, post: Callable[[Message], None], say: Callable[[Message], None]) -> None:
        self._poll_seconds, self._post, self._say = poll_seconds, post, say
        self._wanted_lead = _wanted_lead()
        self._end = inf
        """On the monotonic clock."""
        self._lead = 0.0
        self._stated = read_span(os.environ, time.time())
        job = job_id(os.environ)
        # A job that has outlived its variables has had its limit raised.
        if job and not (self._stated and self._stated.end > time.time()):
            post(TimeLeft(None))
            self._ask(job, is_last=False)
        elif self._stated:
            self._learn(self._stated)

    def due(self, now: float) -> Stop | None:
        left = self._end - now
        if left > self._lead:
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

    def until_stop(self, now: float) -> float:
        return self._end - self._lead - now

    def _ask(self, job: str, is_last: bool) -> None:
        def ask() -> None:
            with suppress(RuntimeError):  # the loop is closed
                try:
                    loop.call_soon_threadsafe(self._on_answer, ask_span(job))
                except RhapsodyError as error:
                    loop.call_soon_threadsafe(self._on_error, job, error, is_last)

        loop = asyncio.get_running_loop()
        threading.Thread(target=ask, name="squeue", daemon=True).start()

    def _on_answer(self, span: Span) -> None:
        if span.end < inf:
            self._say(JobSpan(int(span.start), int(span.end)))
        self._learn(span)

    def _on_error(self, job: str, error: RhapsodyError, is_last: bool) -> None:
        if self._stated:
            self._learn(self._stated)
        elif not is_last:
            self._say(Notice(f"{error}. While the job's end is not known, only a signal stops this run in time"))
            self._post(TimeLeft(inf))
            asyncio.get_running_loop().call_later(self._poll_seconds, self._ask, job, True)

    def _learn(self, span: Span) -> None:
        left, limit = span.end - time.time(), span.end - span.start
        self._end = time.monotonic() + left
        if self._wanted_lead is None:
            self._lead = min(_LEAD_SECONDS, _LEAD_SHARE * limit)
        else:
            self._lead = min(self._wanted_lead, _MOST_LEAD_SHARE * limit)
        closing = self._lead - _usable(self._lead)
        self._post(TimeLeft(left - closing, limit - closing))


def _usable(left: float) -> float:
    return max(0.0, left - min(_CLOSING_SECONDS, _CLOSING_SHARE * left))


def _wanted_lead() -> float | None:
    try:
        return parse_duration(text) if (text := os.environ.get(LEAD)) else None
    except ValueError as error:
        raise SpecError(f"{LEAD}: {error}") from None
