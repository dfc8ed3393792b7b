"""Reading ranges of a rank's part, wherever it is."""

import mmap
from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from rhapsody.checkpoint.arrays import Bytes
from rhapsody.checkpoint.paths import PIECE_BYTES, buffer_path
from rhapsody.messages.allocation import Place
from rhapsody.messages.checkpoints import ReadPart, Source
from rhapsody.messages.control import Reply
from rhapsody.wire import sockets
from rhapsody.wire.connection import Connection

Range = tuple[int, int]
Reader = Callable[[list[Range]], list[Bytes]]

_SMALL_BYTES = 64 << 10
"""Smaller arrays are copied, or one that the task keeps would keep the whole part in memory."""
_MOST_ASKED = 128


def reader_of(source: Source, place: Place, on_progress: Callable[[], None]) -> Reader:
    """Either raises `OSError` if the part is gone or out of reach."""
    if source.node == place.node:
        return _mapped(buffer_path(place.scratch, source.name), source.size)

    def read(ranges: list[Range]) -> list[Bytes]:
        targets = [np.empty(end - start, np.uint8) for start, end in ranges]
        pieces = [
            (start + offset, target[offset : offset + PIECE_BYTES].data)
            for (start, _), target in zip(ranges, targets, strict=True)
            for offset in range(0, len(target), PIECE_BYTES)
        ]
        for _ in _from_node(source, place, pieces) if source.node else _from_file(source.name, pieces):
            on_progress()
        return targets

    return read


def _mapped(path: str, size: int) -> Reader:
    """Copy on write. The controller gives no rank this buffer again."""
    with open(path, "rb") as file:
        data = np.frombuffer(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_COPY), np.uint8)
    return lambda ranges: [data[a:b].copy() if b - a < _SMALL_BYTES else data[a:b] for a, b in ranges]


def _from_file(path: str, pieces: list[tuple[int, memoryview]]) -> Iterator[None]:
    with open(path, "rb") as file:
        for offset, target in pieces:
            file.seek(offset)
            if file.readinto(target) < len(target):
                raise OSError(f"{path} has been cut short")
            yield


def _from_node(source: Source, place: Place, pieces: list[tuple[int, memoryview]]) -> Iterator[None]:
    with sockets.dial(place, source.node, sockets.CHECKPOINT) as sock:
        daemon, unasked, bytes_asked = Connection(sock), deque(pieces), 0
        asked: deque[memoryview] = deque()
        replies = iter(daemon)
        while unasked or asked:
            while unasked and bytes_asked < 2 * PIECE_BYTES and len(asked) < _MOST_ASKED:
                offset, target = unasked.popleft()
                daemon.send(ReadPart(0, source.name, offset, len(target)))
                asked.append(target)
                bytes_asked += len(target)
            reply, target = next(replies, None), asked.popleft()
            if not isinstance(reply, Reply) or len(reply.answer or b"") != len(target):
                raise ConnectionError(f"{source.node} has not given its copy")
            target[:] = reply.answer
            bytes_asked -= len(target)
            yield
