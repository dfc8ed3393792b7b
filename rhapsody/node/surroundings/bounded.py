"""Runs a program that prepares a task, and that may prompt, print without end or hang."""

import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from rhapsody.errors import SpecError
from rhapsody.journal import segments
from rhapsody.node.surroundings.once import Hung

_LIMIT = "RHAPSODY_SETUP_TIMEOUT"
_USUAL_SECONDS = 120.0
_KEPT_BYTES = 1 << 16


def _limit(env: Mapping[str, str]) -> float:
    if _LIMIT not in env:
        return _USUAL_SECONDS
    from rhapsody.specs.units import parse_duration

    try:
        return parse_duration(env[_LIMIT])
    except ValueError as error:
        raise SpecError(f"{_LIMIT}: {error}") from None


def run(
    what: str, argv: Sequence[str], env: Mapping[str, str], folder: str, while_it_works: bool = False
) -> tuple[int, bytes]:
    """Gives the return code and the end of both streams. It has no terminal, and nothing that it starts lives on.

    With `while_it_works`, the limit is on the time in which it reads and writes nothing.
    """
    seconds, printed, done = _limit(env), b"", b""
    deadline = time.monotonic() + seconds
    with subprocess.Popen(
        argv,
        env=env,
        cwd=folder,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    ) as process:
        assert process.stdout
        pipe, ended = process.stdout.fileno(), False
        poller = select.poll()
        poller.register(pipe, select.POLLIN)
        # Its end is not the pipe's, which something in the background may hold open.
        while not ended and time.monotonic() < deadline:
            ended = os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
            if poller.poll(0 if ended else 5):
                printed = (printed + (chunk := os.read(pipe, _KEPT_BYTES)))[-_KEPT_BYTES:]
                if not chunk:
                    poller.unregister(pipe)
            if while_it_works and done != (done := _work_done(process.pid)):
                deadline = time.monotonic() + seconds
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    if not ended:
        how = "made no progress for" if while_it_works else "did not end within"
        raise Hung(f"{what} {how} {seconds:g} s. {_LIMIT} sets that limit{last_words(printed)}")
    return process.returncode, printed


def _work_done(pid: int) -> bytes:
    """Where the kernel does not tell, it is taken to work."""
    try:
        with open(f"/proc/{pid}/io", "rb") as counts:
            return counts.read()
    except OSError:
        return b"%d" % time.monotonic_ns()


def last_words(printed: bytes) -> str:
    lines = segments.last_lines(printed)
    return lines and f"\nThe end of its output:\n{lines}"
