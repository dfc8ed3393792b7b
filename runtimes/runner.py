"""The agent's side of a warm process: its attempts, deadlines, output and death."""

import asyncio
import os
import time
from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from itertools import groupby, islice, repeat
from typing import Any

from msgspec.structs import replace

from rhapsody.client import failures
from rhapsody.journal import segments
from rhapsody.messages.plugins import Host
from rhapsody.messages.records import Printed, Stream
from rhapsody.messages.tasks import Attempt, Outcome, Run
from rhapsody.messages.values import CANCELLED, Exited, Failure, timed_out
from rhapsody.node import oom
from rhapsody.node.child import Child
from rhapsody.runtimes.mpi.rank import first_failure
from rhapsody.runtimes.output import Capture

START_SECONDS = 300
"""A launch that takes longer is stuck, for example on a step that Slurm will not start."""

_STREAMS: tuple[Stream, Stream] = ("stdout", "stderr")
_BUSY = 64
_LEAST_GATHER_SECONDS, _MOST_GATHER_SECONDS = 0.001, 0.01


def redirection(run: Run, attempt: Attempt, stream: Stream) -> str | None:
    path = getattr(run.template, stream)
    return path and os.path.join(attempt.sandbox or run.template.workdir, path)


def gather_seconds(pending: int, last: Outcome) -> float:
    """How long outcomes may pile up without the process running dry. Waking for each costs as much as a quick task."""
    seconds = min((pending - 1) * (last.end - last.start) / 2, _MOST_GATHER_SECONDS)
    return max(seconds, _LEAST_GATHER_SECONDS) if pending > _BUSY or seconds >= _LEAST_GATHER_SECONDS else 0


class ProcessRunner:
    """Subclasses start the process, call `_on_ready` and `_conclude`, and say how attempts are sent."""

    def __init__(self, host: Host, first: Run) -> None:
        self._host = host
        self._loop = asyncio.get_running_loop()
        self.exited: asyncio.Future[None] = self._loop.create_future()
        self._pending: deque[tuple[Attempt, Run]] = deque()
        self._sent = 0
        """How many of the pending attempts, from the front, the process has."""
        self._ready = self._was_ready = self._ending = False
        self._verdict: Failure | None = None
        self._child: Child | None = None
        self._began = time.time()
        self._oom_kills = oom.kills()
        self._timed: Attempt | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._alarm: tuple[float, Callable[[], None]] | None = None
        """The seconds that were left when the timer was last started or stopped, and what it does."""
        self._paused = False
        self._set_timer(START_SECONDS, partial(self._end, Failure("launch", f"did not start within {START_SECONDS} s")))
        self._captures = [Capture(host, stream, self._printer, self._on_output) for stream in _STREAMS]

    @staticmethod
    def flavour(run: Run) -> Hashable:
        raise NotImplementedError

    def run(self, run: Run) -> None:
        self._pending.extend(zip(run.attempts, repeat(run)))
        if run.template.stdout or run.template.stderr:
            for attempt in run.attempts:
                for stream in _STREAMS:
                    if path := redirection(run, attempt, stream):
                        self._host.tell(Printed(attempt.task, attempt.number, stream, path))
        if self._ready:
            self._send(run)
            self._sent += len(run.attempts)
            self._time_first()

    def recall(self) -> None:
        self._give_back(keep=1)

    def kill(self, task: int) -> None:
        self._abort(task, CANCELLED)

    def close(self) -> None:
        self._end(None)

    def pause(self, paused: bool) -> int | None:
        self._paused = paused
        if self._alarm:
            seconds, action = self._alarm
            self._set_timer(self._timer.when() - self._loop.time() if self._timer else seconds, action)
        # Ranks are paused by their own nodes. Their launcher must go on answering Slurm.
        if self._child and not self._ending and self._pending and not self._pending[0][1].template.shape.ranks:
            return self._child.process.pid
        return None

    def _send(self, run: Run) -> None:
        raise NotImplementedError

    def _unsend(self, most: int) -> int:
        """Takes back up to `most` of the attempts that were sent last, and tells how many."""
        return 0

    def _catch_up(self) -> None:
        """Handles all that the process has sent so far."""

    def _hang_up(self) -> None:
        """Shows the process that the SIGTERM which follows is ours, and not Slurm's."""

    def _release(self) -> None:
        """Closes what was opened for the process, which is gone."""

    def _on_output(self, capture: Capture) -> None:
        capture.read()

    def _spawn(self, argv: list[str], **options: Any) -> None:
        stdout, stderr = (capture.write_end for capture in self._captures)
        try:
            self._child = Child(argv, self._on_exit, stdout=stdout, stderr=stderr, cwd="/", **options)
        except OSError as error:
            self._loop.call_soon(self._end, Failure("launch", f"could not start: {failures.summary(error)}"))

    def _on_ready(self) -> None:
        if self._ending:
            return
        if not self._was_ready:
            self._cancel_timer()
        self._ready = self._was_ready = True
        unsent = islice(self._pending, self._sent, None)
        for _, group in groupby(list(unsent), lambda entry: id(entry[1])):
            entries = list(group)
            self._send(replace(entries[0][1], attempts=[attempt for attempt, _ in entries]))
        self._sent = len(self._pending)
        self._time_first()

    def _conclude(self, outcomes: list[Outcome], returned: list[int] | None = None) -> None:
        """Reports the first pending attempts as ended."""
        stdout, stderr = self._captures
        for outcome in outcomes:
            if stdout.tail or stderr.tail or outcome.failure or type(outcome.value) is Exited:
                self._attach_output(outcome)
            self._pending.popleft()
        self._sent = max(0, self._sent - len(outcomes))
        self._time_first()
        self._host.report(self, outcomes, returned or [])

    def _attach_output(self, outcome: Outcome) -> None:
        attempt, run = self._pending[0]
        paths = [redirection(run, attempt, stream) for stream in _STREAMS]
        if outcome.failure and not outcome.failure.detail:
            # Some programs, LAMMPS among them, say what is wrong on standard output.
            out, err = (
                (segments.tail(path) if path else b"") + capture.tail
                for path, capture in zip(paths, self._captures, strict=True)
            )
            outcome.failure = _explained(outcome.failure, out if paths[0] != paths[1] or not paths[0] else b"", err)
            # A rank's wrapper has looked for itself, on the rank's own node.
            code = None if run.template.shape.ranks else outcome.failure.returncode
            if oom.explains(code, self._oom_kills, self._host.place.scratch):
                outcome.failure.message += oom.EXPLANATION
        stored = [capture.finish() for capture in self._captures]
        if isinstance(outcome.value, Exited):
            outcome.value.stdout, outcome.value.stderr = paths[0] or stored[0], paths[1] or stored[1]

    def _printer(self) -> Attempt | None:
        return self._pending[0][0] if self._pending else None

    def _time_first(self) -> None:
        """An attempt's clock starts when it comes to the front of a process that is up."""
        first = self._pending[0][0] if self._sent else None
        if first is not self._timed and not self._ending:
            self._cancel_timer()
            self._timed, self._began = first, time.time()
            if first:
                self._oom_kills = oom.kills()
            if first and (timeout := self._pending[0][1].template.timeout):
                verdict = timed_out(timeout, self._host.place.node)
                if (plan := self._pending[0][1].template.restart) and plan.can_be_told:
                    timeout += plan.grace  # its worker tells it to stop
                self._set_timer(timeout, partial(self._abort, first.task, verdict))

    def _set_timer(self, seconds: float, action: Callable[[], None]) -> None:
        self._cancel_timer()
        self._alarm = seconds, action
        if not self._paused:
            self._timer = self._loop.call_later(seconds, action)

    def _cancel_timer(self) -> None:
        self._alarm = None
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _take_unstarted(self, keep: int) -> list[int]:
        spare = max(0, len(self._pending) - keep)
        taken = min(spare, len(self._pending) - self._sent)
        unsent = self._unsend(spare - taken) if spare > taken else 0
        self._sent -= unsent
        return [self._pending.pop()[0].task for _ in range(taken + unsent)][::-1]

    def _give_back(self, keep: int) -> None:
        if not self._ending and (returned := self._take_unstarted(keep)):
            if self._was_ready:
                self._time_first()
            self._host.report(self, [], returned)

    def _abort(self, task: int, verdict: Failure) -> None:
        """With nothing left to start, the first pending attempt is the one that runs."""
        self._give_back(keep=0)
        self._catch_up()
        if self._sent and self._pending[0][0].task == task:
            self._end(verdict)

    def _end(self, verdict: Failure | None) -> None:
        if self._ending:
            return
        self._ending, self._ready, self._verdict = True, False, verdict
        self._host.gone(self)
        self._cancel_timer()
        if self._child:
            self._hang_up()
            self._child.stop()
        else:
            self._loop.call_soon(self._on_exit, 0)

    def _on_exit(self, returncode: int) -> None:
        self._catch_up()
        self._ending, self._ready = True, False
        self._host.gone(self)
        self._cancel_timer()
        for capture in self._captures:
            for _ in range(64):  # bounded, in case a writer has escaped
                if not capture.read():
                    break
        # A process that never came up is the first attempt's failure, or it would be started again for ever.
        returned = self._take_unstarted(keep=0 if self._was_ready else 1)
        if self._pending:
            attempt, node = self._pending[0][0], self._host.place.node
            failure = self._verdict or failures.ended(returncode, f"on {node}")
            if not self._was_ready and not self._verdict:
                failure = Failure("launch", f"could not start: its process {failure.message}")
            self._conclude(
                [Outcome(attempt.task, attempt.number, node, self._began, time.time(), None, failure)],
                returned,
            )
        elif returned:
            self._host.report(self, [], returned)
        self._release()
        for capture in self._captures:
            capture.close()
        self.exited.set_result(None)


def _explained(failure: Failure, stdout: bytes, stderr: bytes) -> Failure:
    if failure.reason in ("exit", "signal") and (found := first_failure(stderr)):
        # A launcher's own exit code is often that of a rank that it killed.
        where, cause = found
        failure = failures.ended(cause, where) if isinstance(cause, int) else Failure("launch", f"{cause} {where}")
        failure.node = where.partition(")")[0].rpartition(" ")[2]
    parts = [
        ("The end of stdout:", segments.last_lines(stdout, 5)),
        ("The end of stderr:", segments.last_lines(stderr)),
    ]
    return replace(failure, detail="\n".join(f"{title}\n{text}" for title, text in parts if text))
