"""A node's share of the store: its limit, and its segments, which are files in memory.

A reader holds a shared `flock`, which lasts as long as its mapping does, also in a forked process. A segment is
written again only when that lock is free, and under a new name.
"""

import fcntl
import os
import shutil
import time
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from rhapsody.specs.units import format_size

SPARE_SECONDS = 10.0
"""For how long a segment is kept for reuse. Fresh pages cost several times the copy into them."""
_WANTED_SECONDS = 2.0


class Full(Exception):
    pass


def segment_path(scratch: str, segment: str) -> str:
    return f"{scratch}/values/{segment}"


def open_locked(scratch: str, segment: str) -> int | None:
    """A descriptor under which the segment cannot change. None if it is gone."""
    path = segment_path(scratch, segment)
    try:
        fd = os.open(path, os.O_RDONLY)
    except FileNotFoundError:
        return None
    fcntl.flock(fd, fcntl.LOCK_SH)
    if os.path.exists(path):
        return fd
    os.close(fd)
    return None


def write_at(fd: int, data: bytes | memoryview, offset: int) -> int:
    """Gives the offset behind it. Unlike a write to a mapping, this fails with an error where memory runs out."""
    rest = memoryview(data)
    while rest:
        written = os.pwrite(fd, rest, offset)
        rest, offset = rest[written:], offset + written
    return offset


@dataclass(slots=True)
class _Spare:
    size: int
    since: float
    wanted_until: float


class Memory:
    def __init__(self, scratch: str, node: str, limit: int) -> None:
        self.limit = limit
        self._scratch, self._node = scratch, node
        self._used = 0
        self._live: dict[str, int] = {}
        self._spare: dict[str, _Spare] = {}
        prefix = os.urandom(4).hex()
        self._names = (f"{prefix}-{number}" for number in count())
        shutil.rmtree(folder := segment_path(scratch, ""), ignore_errors=True)  # what a daemon before us has left
        os.mkdir(folder)

    def charge(self, size: int, may_refuse: bool = True) -> None:
        if may_refuse and size > 0 and self._used + size > self.limit:
            self._make_room(size)
        self._used += size

    def allocate(self, size: int) -> str:
        name, now = next(self._names), time.monotonic()
        for old, spare in list(self._spare.items()):
            if size / 2 <= spare.size <= 2 * size and spare.wanted_until < now and self._rename_if_unread(old, name):
                self._used -= self._spare.pop(old).size
                break
        try:
            self.charge(size)
            with open(segment_path(self._scratch, name), "ab") as file:
                file.truncate(size)
        except (Full, OSError) as error:
            self._unlink(name)
            if isinstance(error, Full):
                raise
            self._used -= size
            raise Full(f"{self._node} has no memory left: {error.strerror}") from None
        self._live[name] = size
        return name

    def retire(self, segment: str, is_wanted: bool = False) -> None:
        """It can still be read until its memory is needed."""
        if (size := self._live.pop(segment, None)) is not None:
            now = time.monotonic()
            self._spare[segment] = _Spare(size, now, now + _WANTED_SECONDS if is_wanted else 0.0)

    def want(self, segment: str) -> bool:
        """Whether it is still there. If so, it is not reused for a moment."""
        if spare := self._spare.get(segment):
            spare.since = time.monotonic()
            spare.wanted_until = spare.since + _WANTED_SECONDS
        return self.has(segment)

    def has(self, segment: str) -> bool:
        return segment in self._live or segment in self._spare

    def sweep(self) -> None:
        now = time.monotonic()
        for segment in [segment for segment, spare in self._spare.items() if now - spare.since > SPARE_SECONDS]:
            self._drop_if_unread(segment)

    def _make_room(self, size: int) -> None:
        for segment in sorted(self._spare, key=lambda segment: self._spare[segment].wanted_until):
            self._drop_if_unread(segment)
            if self._used + size <= self.limit:
                return
        held = sum(spare.size for spare in self._spare.values())
        readers = f", {format_size(held)} of it in old values that readers still hold" if held else ""
        raise Full(
            f"the store is full on {self._node}: it needs {format_size(size)} more, and has {format_size(self._used)} "
            f"of {format_size(self.limit)} in use{readers}. Delete values, or raise store_memory"
        )

    def _drop_if_unread(self, segment: str) -> None:
        if self._rename_if_unread(segment, "dropped"):
            self._unlink("dropped")
            self._used -= self._spare.pop(segment).size

    def _rename_if_unread(self, segment: str, name: str) -> bool:
        try:
            with open(path := segment_path(self._scratch, segment), "rb", buffering=0) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                os.rename(path, segment_path(self._scratch, name))
        except (BlockingIOError, FileNotFoundError):
            return False
        return True

    def _unlink(self, segment: str) -> None:
        with suppress(FileNotFoundError):
            os.truncate(path := segment_path(self._scratch, segment), 0)  # a writer may keep it mapped
            os.unlink(path)
