"""A node's checkpoint daemon. Buffers are files in memory that the controller knows, so its death loses nothing."""

import asyncio
import os
import socket
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from io import BufferedReader
from zlib import crc32

from rhapsody.checkpoint.paths import PIECE_BYTES, buffer_path
from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.checkpoints import CheckPart, CopyPart, DropBuffer, FlushPart, ReadPart
from rhapsody.messages.control import Reply
from rhapsody.messages.values import Failure
from rhapsody.wire import sockets
from rhapsody.wire.asker import Asker
from rhapsody.wire.background import spawn
from rhapsody.wire.channel import Channel

_PIECES_AT_ONCE = 3
_CHUNK_BYTES = 1 << 20


class CheckpointDaemon:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._copying = asyncio.Lock()

    def accept(self, sock: socket.socket) -> None:
        Channel(sock, self._on_messages, lambda _: None)

    def on_agent(self, agent: Channel, messages: list[Message]) -> None:
        """Its orders come from the controller."""

    def on_port(self, name: str, listener: socket.socket) -> None:
        """It has none."""

    def _on_messages(
        self, client: Channel, orders: list[ReadPart | CopyPart | FlushPart | CheckPart | DropBuffer]
    ) -> None:
        for order in orders:
            if isinstance(order, ReadPart):  # at once, since readers count on the order
                client.send(Reply(order.ticket, self._read(order)))
            else:
                spawn(self._carry_out(client, order))

    async def _carry_out(self, client: Channel, order: CopyPart | FlushPart | CheckPart | DropBuffer) -> None:
        reply = Reply(order.ticket)
        try:
            match order:
                case CopyPart():
                    async with self._copying:
                        reply.answer = await self._copy(order)
                case FlushPart():
                    reply.answer = await asyncio.to_thread(self._flush, order)
                case CheckPart():
                    reply.answer = await asyncio.to_thread(_flaw, order)
                case DropBuffer():
                    await asyncio.to_thread(self._drop, order)
        except OSError as error:
            reply.failure = Failure("output", error.strerror or str(error))
        client.send(reply)

    def _path(self, buffer: str) -> str:
        return buffer_path(self._place.scratch, buffer)

    def _read(self, order: ReadPart) -> bytes | None:
        with suppress(FileNotFoundError), open(self._path(order.buffer), "rb", buffering=0) as file:
            return os.pread(file.fileno(), order.length, order.offset)
        return None

    async def _copy(self, order: CopyPart) -> bool:
        source, path = order.source, self._path(order.buffer)
        with suppress(FileExistsError):
            os.mkdir(os.path.dirname(path))
        peer, unasked = Asker(self._place, source.node, sockets.CHECKPOINT), deque(range(0, source.size, PIECE_BYTES))
        asked: deque[asyncio.Future[Reply | None]] = deque()
        try:
            with open(path, "wb") as file:
                while unasked or asked:
                    while unasked and len(asked) < _PIECES_AT_ONCE:
                        offset = unasked.popleft()
                        asked.append(peer.ask(ReadPart(0, source.name, offset, min(PIECE_BYTES, source.size - offset))))
                    if not ((reply := await asked.popleft()) and reply.answer):
                        return False
                    file.write(reply.answer)
                return file.tell() == source.size
        finally:
            peer.close()

    def _flush(self, order: FlushPart) -> int:
        checksum = 0
        with open(self._path(order.buffer), "rb") as buffer, open(order.path, "wb") as file:
            for chunk in _chunks(buffer, order.size):
                checksum = crc32(chunk, checksum)
                file.write(chunk)
            file.flush()
            os.fsync(file.fileno())
        return checksum

    def _drop(self, order: DropBuffer) -> None:
        with suppress(FileNotFoundError):
            if not order.is_read:
                os.truncate(self._path(order.buffer), 0)  # its rank may keep it mapped
            os.unlink(self._path(order.buffer))


def _flaw(order: CheckPart) -> str:
    """A file system that fails says nothing about the file, so that raises."""
    checksum = 0
    try:
        with open(order.path, "rb") as file:
            if (size := os.fstat(file.fileno()).st_size) != order.size:
                return f"it has {size:,} bytes in place of {order.size:,}"
            for chunk in _chunks(file, size):
                checksum = crc32(chunk, checksum)
    except FileNotFoundError:
        return "it is missing"
    return "" if checksum == order.crc32 else "its checksum is wrong"


def _chunks(file: BufferedReader, size: int) -> Iterator[memoryview]:
    room = memoryview(bytearray(_CHUNK_BYTES))
    while size:
        if not (length := file.readinto(room[:size])):
            raise OSError(f"{file.name} ends too early")
        size -= length
        yield room[:length]
