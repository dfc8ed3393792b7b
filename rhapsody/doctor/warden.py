"""Keeps the checks in processes of their own, so that the command ends in time and leaves nothing behind.

The command only prints. Its child, the warden, outlives even a `kill -9` of it, to clear up after the examiner.
"""

import os
import select
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

import psutil
from msgspec import json

from rhapsody.doctor.findings import CHECKS, Finding, after, cut_short, excerpt
from rhapsody.doctor.patience import MORE_TIME, Budget
from rhapsody.node import family, linux

_SLACK_SECONDS = 1.0
_KEEPER_SECONDS = 7.0
_CLEARING_SECONDS = 10.0


def watch(run_dir: Path, seconds: float) -> Generator[Finding, None, None]:
    """Gives at least one finding for every check, and ends when all is cleared up."""
    budget, patience = Budget(seconds), Budget(seconds + _SLACK_SECONDS)
    findings, tell = os.pipe()
    lifeline, hold = os.pipe()
    gone, present = os.pipe()
    sys.stdout.flush()
    if not (warden := os.fork()):
        _close(findings, hold, gone)
        _ward(run_dir, budget, tell, lifeline, present)
    _close(tell, lifeline, present)
    try:
        unheard: Sequence[str] = CHECKS
        for line in _lines(findings, patience):
            yield (finding := json.decode(line, type=Finding))
            unheard = after(finding.check)
        if patience.share(1):
            fix = "Look for a limit on memory or processes (ulimit -a), or a job that is ending"
            yield from cut_short(unheard, "the process that runs the checks has died", fix)
        else:
            fix = f"Look for a file system or a command of Slurm that hangs. {MORE_TIME}"
            yield from cut_short(unheard, "time ran out during this check", fix)
    finally:
        _close(findings, hold)
        if select.select([gone], [], [], _CLEARING_SECONDS)[0]:
            with suppress(ChildProcessError):
                os.waitpid(warden, 0)
        else:
            print(f"rhapsody: process {warden} is still clearing up. A file system may hang", file=sys.stderr)
        os.close(gone)


def _lines(fd: int, patience: Budget) -> Iterator[bytes]:
    rest = b""
    while select.select([fd], [], [], patience.share(1))[0] and (chunk := os.read(fd, 1 << 16)):
        *lines, rest = (rest + chunk).split(b"\n")
        yield from lines


def _examine(budget: Budget, run_dir: Path, note: Callable[[Path], object]) -> Iterator[Finding]:
    unheard: Sequence[str] = CHECKS
    try:
        from rhapsody.doctor.examination import examine  # here, where a slow or broken import is bounded and reported

        for finding in examine(run_dir, budget, note):
            unheard = after(finding.check)
            yield finding
    except Exception:
        fix = "Install Rhapsody again in a clean environment. If the error stays, please report it"
        yield from cut_short(unheard or CHECKS[-1:], "it could not be run", fix, excerpt(traceback.format_exc()))


def _tell(findings: Iterator[Finding], fd: int) -> None:
    with open(fd, "wb") as pipe:
        for finding in findings:
            # Paths may hold bytes that are no text.
            finding.summary, finding.fix = excerpt(finding.summary), excerpt(finding.fix)
            pipe.write(json.encode(finding) + b"\n")
            pipe.flush()


def _ward(run_dir: Path, budget: Budget, tell: int, lifeline: int, present: int) -> NoReturn:
    """Clears up when `lifeline` ends. The examiner notes each folder before it makes it."""
    try:
        os.setsid()
        linux.adopt_orphans()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # Or a process that is stuck in the kernel would hold up whoever reads the command's output.
        null = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(null, stream)
        noted, note = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        if not (examiner := os.fork()):
            linux.signal_on_parent_death(signal.SIGKILL)
            _close(lifeline, present)
            _tell(_examine(budget, run_dir, lambda folder: os.write(note, bytes(folder) + b"\0")), tell)
            os._exit(0)
        os.close(tell)
        for signum in (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT):  # Slurm signals every process of a job
            signal.signal(signum, lambda *_: os.kill(examiner, signal.SIGKILL))
        os.read(lifeline, 1)
        os.kill(examiner, signal.SIGKILL)
        _end_descendants()
        with suppress(BlockingIOError):
            # The last first, since those were made in place of one that may hang.
            for folder in reversed(os.read(noted, 1 << 16).split(b"\0")[:-1]):
                shutil.rmtree(os.fsdecode(folder), ignore_errors=True)
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass
    finally:
        os._exit(0)


def _end_descendants() -> None:
    """A session's keeper gets time to clear up on every node, and srun to end its step."""
    me, asked = psutil.Process(), set[psutil.Process]()
    deadline = time.monotonic() + _KEEPER_SECONDS
    while family.descendants(me.pid) and time.monotonic() < deadline:
        orphans = set(me.children()) - asked
        family.end(orphans, signal.SIGTERM)
        asked |= orphans
        time.sleep(0.05)
    steps = [process for process in family.descendants(me.pid) if family.is_srun(process)]
    family.end(steps, signal.SIGTERM)
    family.wait(steps, 1)
    for _ in range(3):
        family.end(left := family.descendants(me.pid), signal.SIGKILL)
        family.wait(left, 0.3)


def _close(*fds: int) -> None:
    for fd in fds:
        os.close(fd)
