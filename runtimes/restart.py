"""An attempt of a program that has a `Restart`: how it goes on, and how it is told to stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from math import inf
from pathlib import Path

from msgspec.structs import replace

from rhapsody.client.pulse import PulseWriter
from rhapsody.messages.allocation import Place
from rhapsody.messages.tasks import Attempt, RestartPlan, Run
from rhapsody.messages.values import STOPPED, Exited, Failure, timed_out
from rhapsody.node.programs import signal_programs
from rhapsody.node.restart_files import newest_match, progress_size
from rhapsody.runtimes.commands import run_command
from rhapsody.runtimes.mpi import rank
from rhapsody.wire import flags
from rhapsody.wire.pulses import OF_THE_FILE

_LOOK_SECONDS = 0.05


def run_restartable(run: Run, attempt: Attempt, args: Sequence[object], place: Place) -> Exited | Failure:
    plan, folder = run.template.restart, os.getcwd()
    assert plan
    if flags.must_stop(place.scratch, f"{attempt.task}.{attempt.number}"):
        return STOPPED
    if plan.stop_file:
        Path(plan.stop_file).unlink(missing_ok=True)
    if match := newest_match(plan, folder, attempt.since):
        args = [*args, *(word.replace("{file}", match) for word in plan.args)]
    with _following_progress(plan, attempt, folder, place) if plan.progress and place.pulse_seconds else nullcontext():
        return _run_until_told(run, attempt, args, place)


@contextmanager
def _following_progress(plan: RestartPlan, attempt: Attempt, folder: str, place: Place) -> Iterator[None]:
    def follow(size: int) -> None:
        while not ended.wait(place.pulse_seconds / 2):
            before, size = size, progress_size(plan, folder)
            if size != before:
                pulse.sign()

    ended = threading.Event()
    pulse = PulseWriter(place.scratch, attempt.task, attempt.number, OF_THE_FILE)
    pulse.sign()
    follower = threading.Thread(
        target=follow, args=[progress_size(plan, folder)], name="rhapsody progress", daemon=True
    )
    follower.start()
    try:
        yield
    finally:
        ended.set()
        follower.join()
        pulse.close()


def _run_until_told(run: Run, attempt: Attempt, args: Sequence[object], place: Place) -> Exited | Failure:
    template, plan, folder = run.template, run.template.restart, os.getcwd()
    assert plan
    if not plan.can_be_told:
        return run_command(run, attempt, args, place)
    if template.shape.ranks:
        order = (rank.STOP_ORDER, f"{plan.signal or 0} {template.timeout or inf}")
        run = replace(run, template=replace(template, env=(*template.env, order)))
    stopper = _Stopper(run, f"{attempt.task}.{attempt.number}", plan, folder, place)
    stopper.start()
    try:
        with _deaf_to_the_warning() if plan.signal != signal.SIGUSR1 else nullcontext():
            result = run_command(run, attempt, args, place)
    finally:
        stopper.ended.set()
        stopper.join()
    if verdict := stopper.verdict():
        return verdict
    if isinstance(result, Exited) and plan.stop_file and os.path.exists(plan.stop_file):
        return Failure("exit", f"has not finished: something else created its stop file {plan.stop_file!r} in {folder}")
    return result


@contextmanager
def _deaf_to_the_warning() -> Iterator[None]:
    """Slurm can send SIGUSR1 to every process, which must not kill a program that is stopped in another way."""
    handler = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        yield
    finally:
        signal.signal(signal.SIGUSR1, handler)


class _Stopper(threading.Thread):
    def __init__(self, run: Run, attempt: str, plan: RestartPlan, folder: str, place: Place) -> None:
        super().__init__(name="rhapsody stopper", daemon=True)
        self.ended = threading.Event()
        self._template, self._plan, self._folder, self._place = run.template, plan, folder, place
        self._attempt, self._began = attempt, time.monotonic()
        self._verdict: Failure | None = None

    def verdict(self) -> Failure | None:
        """Why the program is to stop. However it then exits, it has not finished."""
        timeout, scratch = self._template.timeout, self._place.scratch
        if flags.must_stop(scratch, self._attempt):
            return STOPPED
        if timeout and time.monotonic() - self._began >= timeout + flags.paused_seconds(scratch, self._attempt):
            self._verdict = timed_out(timeout, self._place.node)
        return self._verdict

    def run(self) -> None:
        while not self.ended.wait(_LOOK_SECONDS):
            if self.verdict():
                self._tell()
                return

    def _tell(self) -> None:
        if self._plan.stop_file:
            path = Path(self._folder, self._plan.stop_file)
            with suppress(OSError):  # it is then ended after its grace
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
        # A launcher would turn some signals into SIGKILL, so each rank's wrapper sends its own.
        if self._plan.signal and not self._template.shape.ranks:
            signal_programs(os.getpid(), self._plan.signal)
