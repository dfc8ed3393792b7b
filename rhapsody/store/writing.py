"""Fills a segment. One that comes back to the same writer is still mapped, which halves the time."""

import mmap
import os
from collections import OrderedDict
from contextlib import suppress

from rhapsody.store.memory import write_at

_MOST_KEPT = 4
_BLOCK_BYTES = 512

_kept: OrderedDict[tuple[int, int, int], mmap.mmap] = OrderedDict()
"""They hold no memory of their own: the daemon empties a file before it drops it."""


def fill(path: str, parts: list[bytes | memoryview]) -> None:
    with open(path, "r+b", buffering=0) as file:
        found, offset = os.fstat(file.fileno()), 0
        if found.st_blocks * _BLOCK_BYTES < found.st_size:  # through a mapping, a lack of pages would be a SIGBUS
            for part in parts:
                offset = write_at(file.fileno(), part, offset)
            return
        identity = found.st_dev, found.st_ino, found.st_size
        mapping = _kept.pop(identity, None) or mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    mapping.seek(0)
    for part in parts:
        mapping.write(part)
    _kept[identity] = mapping
    if len(_kept) > _MOST_KEPT:
        with suppress(KeyError):
            _kept.popitem(last=False)


def forget_mappings() -> None:
    _kept.clear()
