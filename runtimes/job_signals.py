"""Slurm signals every process of a job. A worker outlives that, so that its task has time to stop."""

import os
import resource
import select
import signal
import threading
import time

from rhapsody.messages.tasks import Template
from rhapsody.messages.values import Failure, Value
from rhapsody.node.programs import children
from rhapsody.wire import flags

_KEEPER_SECONDS = 1.0
"""How long after a worker the keeper may get the same signal."""
_STRAGGLER_SECONDS = 0.1
_SIGNALLED_CODES = {code for signum in (signal.SIGTERM, signal.SIGUSR1) for code in (-signum, 128 + signum)}


class JobSignals:
    def __init__(self, scratch: str) -> None:
        self.hit_children = False
        """A function's own processes may have been ended, and it may not have noticed."""
        self._scratch, self._pid = scratch, os.getpid()
        self._dismissal = select.poll()
        self._has_come = False
        """Remembered, since a keeper that ends at the signal takes the flag with it."""

    def outlive(self, signum: int, agent: int | None = None) -> None:
        """An `agent` hangs up before it sends the signal itself."""
        if threading.current_thread() is threading.main_thread():
            if agent is not None:
                self._dismissal.register(agent, select.POLLRDHUP)
            signal.signal(signum, self._on_signal)
            signal.siginterrupt(signum, False)
            os.register_at_fork(after_in_child=lambda: self._forget(signum))

    def reached_command(self, template: Template, result: Value | Failure) -> bool:
        """Many programs save and exit with 0 on these signals."""
        if self._has_come:
            return True
        if template.restart or (isinstance(result, Failure) and result.returncode in _SIGNALLED_CODES):
            return self._await_flag(_STRAGGLER_SECONDS)
        return bool(flags.job_signal(self._scratch))

    def _on_signal(self, signum: int, frame: object) -> None:
        if self._await_flag(_KEEPER_SECONDS):
            self._has_come = True
            self.hit_children = bool(children(self._pid) or resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
        else:
            signal.signal(signum, signal.SIG_DFL)
            os.kill(os.getpid(), signum)

    def _await_flag(self, seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while not self._dismissal.poll(0):
            if flags.job_signal(self._scratch):
                return True
            if time.monotonic() > deadline:
                break
            time.sleep(0.005)
        return False

    def _forget(self, signum: int) -> None:
        if signal.getsignal(signum) == self._on_signal:
            signal.signal(signum, signal.SIG_DFL)
