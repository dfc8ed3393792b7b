"""The few calls that Python's library lacks."""

import ctypes

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36

_libc = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Descendants whose parent dies become children of this process, not of init."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def signal_on_parent_death(signum: int) -> None:
    _libc.prctl(_PR_SET_PDEATHSIG, int(signum), 0, 0, 0)


def flush_c_streams() -> None:
    _libc.fflush(None)
