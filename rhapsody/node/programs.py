"""Sends a signal to a program, past the shells that started it. Each rank's wrapper may import this."""

import os
from contextlib import suppress

_SHELLS = ("bash", "sh", "dash", "zsh", "ksh")
_SIGINT, _SIGVTALRM = 2, 26


def signal_programs(parent: int, signum: int) -> None:
    """It goes to the topmost descendants that handle it, or else to the children."""
    for child in children(parent):
        for pid in _handlers(child, signum) or [child]:
            with suppress(OSError):
                os.kill(pid, signum)


def children(parent: int) -> list[int]:
    found: list[int] = []
    with suppress(OSError):
        for thread in os.listdir(f"/proc/{parent}/task"):
            with suppress(OSError), open(f"/proc/{parent}/task/{thread}/children") as listed:
                found += map(int, listed.read().split())
    return found


def _handlers(pid: int, signum: int) -> list[int]:
    try:
        with open(f"/proc/{pid}/status", "rb") as lines:
            status = {name: value.strip() for name, _, value in (line.partition(b":") for line in lines)}
    except OSError:
        return []
    is_shell = _executable(pid) in _SHELLS
    caught = int(status.get(b"SigCgt", b"0"), 16) | (0 if is_shell else int(status.get(b"SigBlk", b"0"), 16))
    handles = caught >> signum - 1 & 1
    # A shell catches SIGINT of its own accord, and every signal if it has a trap on EXIT.
    if handles and not (is_shell and (signum == _SIGINT or caught >> _SIGVTALRM - 1 & 1)):
        return [pid]
    return [found for child in children(pid) for found in _handlers(child, signum)] or [pid] * handles


def _executable(pid: int) -> str:
    """Not the process's name, which for a script is that of the script."""
    with suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{pid}/exe"))
    return ""
