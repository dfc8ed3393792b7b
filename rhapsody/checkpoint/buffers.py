"""A rank's mappings of its buffers. Fresh pages cost many times the copy into them, so the next is made ahead."""

import errno
import mmap
import os
import threading
from contextlib import suppress

import numpy as np
import psutil

from rhapsody.checkpoint.arrays import Bytes
from rhapsody.checkpoint.paths import buffer_path
from rhapsody.messages.checkpoints import Buffers


class Mappings:
    def __init__(self, scratch: str) -> None:
        self._scratch = scratch
        self._mapped: dict[str, Bytes] = {}
        self._unused: set[str] = set()
        """Prepared here, perhaps after the daemon had dropped them."""
        self._ahead: threading.Thread | None = None

    def get(self, buffers: Buffers) -> Bytes:
        """Raises `OSError` if the node lacks the memory."""
        self.settle()
        self._mapped = {name: memory for name, memory in self._mapped.items() if name in buffers.own}
        self._remove(self._unused.difference(buffers.own))
        self._unused.discard(buffers.name)
        if buffers.name not in self._mapped:
            self._map(buffers.name, buffers.capacity)
        return self._mapped[buffers.name]

    def prepare(self, buffers: Buffers) -> None:
        def try_to_map() -> None:
            with suppress(OSError, ValueError):  # `get` tries again, or the buffer has been dropped
                self._map(buffers.name, buffers.capacity)

        self._unused.add(buffers.name)
        self._ahead = threading.Thread(target=try_to_map, name="rhapsody buffer", daemon=True)
        self._ahead.start()

    def settle(self) -> None:
        if self._ahead:
            self._ahead.join()
            self._ahead = None

    def close(self) -> None:
        self.settle()
        self._mapped.clear()
        self._remove(self._unused.copy())

    def _remove(self, names: set[str]) -> None:
        self._unused -= names
        for name in names:
            with suppress(FileNotFoundError):
                os.unlink(buffer_path(self._scratch, name))

    def _map(self, name: str, capacity: int) -> None:
        # A file system in memory may be as large as all of it, and the kernel would rather kill than refuse.
        if capacity > psutil.virtual_memory().available:
            raise OSError(errno.ENOMEM, os.strerror(errno.ENOMEM))
        path = buffer_path(self._scratch, name)
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(path))
        with open(path, "a+b", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, capacity)  # through a mapping, a lack of pages would be a SIGBUS
            memory = mmap.mmap(file.fileno(), capacity, mmap.MAP_SHARED | mmap.MAP_POPULATE)
        self._mapped[name] = np.frombuffer(memory, np.uint8)
