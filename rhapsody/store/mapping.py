"""A segment in a reader's memory. Python's own `mmap` would keep a descriptor open for each."""

import ctypes
import gc
import mmap
import os
import weakref

import numpy as np

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_libc.mprotect.argtypes = ctypes.c_ssize_t, ctypes.c_size_t, ctypes.c_int
_libc.munmap.argtypes = ctypes.c_ssize_t, ctypes.c_size_t


class _Mapping:
    def __init__(self, address: int, size: int) -> None:
        self.__array_interface__ = {"data": (address, True), "shape": (size,), "typestr": "|u1", "version": 3}
        weakref.finalize(self, _libc.munmap, address, size).atexit = False
        _recent.add(self)


_recent: weakref.WeakSet[_Mapping] = weakref.WeakSet()


def free_cycles() -> None:
    """At a task's end. An idle worker collects no garbage, and an array in it would keep the store full."""
    if _recent:
        gc.collect()
        _recent.clear()


def mapped(fd: int, size: int) -> memoryview:
    """Read-only. It lasts, and the descriptor's lock with it, as long as anything refers to it."""
    address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE, fd, 0)
    if address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    # Code that ignores the flag, as torch does, then writes to a copy of its own and does not crash.
    _libc.mprotect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)
    return np.asarray(_Mapping(address, size)).data
