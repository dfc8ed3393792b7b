"""Ending a process together with all that it started. Processes are only ever found by descent or session."""

import os
import signal
import time
from collections.abc import Collection
from contextlib import suppress

import psutil

from rhapsody.node import shared_memory

GRACE_SECONDS = 2.0
SRUN_GRACE_SECONDS = 10.0


def end_family(leader: int, grace: float = GRACE_SECONDS) -> None:
    """Returns when a session leader, its session and its descendants are gone. SIGTERM comes first."""
    members = _family(leader)
    end(members, signal.SIGTERM)
    wait(members, grace)
    # Killing srun would say nothing about its ranks, so it gets longer to end them.
    wait([member for member in members if is_srun(member)], SRUN_GRACE_SECONDS)
    for _ in range(10):
        if not (members := alive({*members, *_family(leader)})):
            return
        end(members, signal.SIGKILL)
        wait(members, 1)


def descendants(pid: int) -> list[psutil.Process]:
    try:
        return alive(psutil.Process(pid).children(recursive=True))
    except psutil.Error:
        return []


def is_srun(process: psutil.Process, option: str | None = None) -> bool:
    try:
        return process.name() == "srun" and (option is None or option in process.cmdline())
    except psutil.Error:
        return False


def end(processes: Collection[psutil.Process], signum: int) -> None:
    # Stopped while we look, so that none makes a segment unseen, and no launcher kills its ranks first.
    stopped = [process for process in processes if not is_srun(process)]
    _send(stopped, signal.SIGSTOP)
    segments = set().union(*(shared_memory.held_by(process.pid) for process in stopped))
    _send(processes, signum)
    _send(stopped, signal.SIGCONT)
    shared_memory.remove(segments)


def _send(processes: Collection[psutil.Process], signum: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(signum)


def wait(processes: Collection[psutil.Process], seconds: float) -> None:
    """Unlike `psutil.wait_procs`, this leaves exit codes for their owners to collect."""
    deadline, pause = time.monotonic() + seconds, 0.001
    while (processes := alive(processes)) and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.05))


def alive(processes: Collection[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1):
                found.append(process)
    return found


def computing(processes: Collection[psutil.Process]) -> list[psutil.Process]:
    found = []
    for process in processes:
        with suppress(psutil.Error):
            if process.status() == psutil.STATUS_RUNNING:
                found.append(process)
    return found


def _family(leader: int) -> list[psutil.Process]:
    members = set(descendants(leader))
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if pid == leader or os.getsid(pid) == leader:
                members.add(psutil.Process(pid))
    return alive(members)
