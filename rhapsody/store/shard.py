"""The keys whose home is this node, and marks of those for which it stands in if their home is lost."""

import asyncio
import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from rhapsody.messages.store import Entry
from rhapsody.store.memory import Memory

LOST = Entry("bytes")
_BYTES_PER_KEY = 256
_LEAST_LINES = 10_000


class Shard:
    """It lists its keys in a file, so that a successor can tell a lost value from one that is yet to come."""

    def __init__(self, scratch: str, memory: Memory) -> None:
        self.entries: dict[str, Entry] = {}
        self._memory = memory
        self._waiters: defaultdict[str, set[asyncio.Future[None]]] = defaultdict(set)
        self._path = Path(scratch, "keys")
        with suppress(FileNotFoundError):
            for line in self._path.read_bytes().split(b"\n")[:-1]:
                key = bytes.fromhex(line[1:].decode()).decode()
                self.entries.pop(key, None) if line[:1] == b"-" else self.entries.setdefault(key, LOST)
        memory.charge(sum(_cost(key, LOST) for key in self.entries), may_refuse=False)
        self._list_afresh()

    def write(self, key: str, entry: Entry | None) -> Entry | None:
        """Gives what was there. Raises `Full`, and then changes nothing."""
        old = self.entries.get(key)
        self._memory.charge(_cost(key, entry) - _cost(key, old), may_refuse=bool(entry and entry.data is not None))
        if entry is None:
            self.entries.pop(key, None)
        else:
            self.entries[key] = entry
            for waiter in self._waiters.pop(key, ()):
                if not waiter.done():
                    waiter.set_result(None)
        if (old is None) != (entry is None):
            self._note(b"-" if entry is None else b"+", key)
        return old

    async def wait(self, key: str, seconds: float) -> Entry | None:
        if key not in self.entries and seconds > 0:
            waiters = self._waiters[key]
            waiters.add(waiter := asyncio.get_running_loop().create_future())
            try:
                await asyncio.wait([waiter], timeout=seconds)
            finally:
                waiters.discard(waiter)
                if not waiters and self._waiters.get(key) is waiters:
                    del self._waiters[key]
        return self.entries.get(key)

    def _note(self, sign: bytes, key: str) -> None:
        self._lines += 1
        with suppress(OSError):  # memory that is full is for the next large value to report
            os.write(self._file.fileno(), _line(sign, key))
            if self._lines > 2 * len(self.entries) + _LEAST_LINES:
                self._list_afresh()

    def _list_afresh(self) -> None:
        self._lines = len(self.entries)
        (fresh := self._path.with_suffix(".new")).write_bytes(b"".join(_line(b"+", key) for key in self.entries))
        self._file = fresh.rename(self._path).open("ab", buffering=0)


def _line(sign: bytes, key: str) -> bytes:
    return b"%s%s\n" % (sign, key.encode().hex().encode())


def _cost(key: str, entry: Entry | None) -> int:
    return _BYTES_PER_KEY + len(key) + len(entry.data or b"") if entry else 0
