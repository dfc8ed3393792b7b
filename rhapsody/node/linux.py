"""The few calls that Python's library lacks."""

import ctypes
import os

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CLONE_FS = 0x200
_TGKILL = {"x86_64": 234, "aarch64": 131, "ppc64le": 250}
"""The C library has it only from 2.30 on."""

_libc = ctypes.CDLL(None)


def adopt_orphans(adopt: bool = True) -> None:
    """Descendants whose parent dies become children of this process, not of init."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, int(adopt), 0, 0, 0)


def signal_on_parent_death(signum: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signum), 0, 0, 0)


def set_command_line(argv: list[str]) -> None:
    """What `ps` shows, as far as it fits where the original was."""
    with open("/proc/self/stat", "rb") as stat:
        start, end = map(int, stat.read().rpartition(b")")[2].split()[45:47])
    if start:  # some sandboxes do not tell
        text = b"\0".join(map(os.fsencode, argv))[: end - start - 1]
        ctypes.memmove(start, text.ljust(end - start, b"\0"), end - start)


def own_working_directory() -> None:
    """From here on `chdir` moves only this thread and those that it starts. Some containers forbid it."""
    _libc.unshare(_CLONE_FS)


def flush_c_streams() -> None:
    _libc.fflush(None)


def signal_main_thread(pid: int, signum: int) -> None:
    """Any of its threads could take a signal that is sent to a stopped process."""
    if number := _TGKILL.get(os.uname().machine):
        _libc.syscall(number, pid, pid, signum)
    else:
        os.kill(pid, signum)
