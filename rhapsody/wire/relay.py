"""The Ray actor, one per node, that carries connections between the nodes' Unix sockets.

So every other process speaks Unix sockets alone, and none but this one has Ray's threads beside its loop.
All that one node has for another goes in one call at a time, which keeps the order and makes the batches.
"""

import asyncio
import logging
import struct
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Any

import ray
from msgspec import json

from rhapsody.messages.allocation import Place
from rhapsody.messages.control import Dial
from rhapsody.wire import sockets
from rhapsody.wire.frames import Unframer

_MOST_PER_CALL = 8 << 20
_CHUNK = 1 << 20
_KEEP_ALIVE_SECONDS = 3

Link = tuple[str, int]
"""The node that dialled, and its serial number for the connection."""

Packet = tuple[Link, str | bytes | None]
"""The name of the socket to connect to, data, or the end of the connection."""


def relay_name(node: str) -> str:
    return f"relay {node}"


class Relay:
    def __init__(self, place: bytes) -> None:
        self._place = json.decode(place, type=Place)
        self._writers: dict[str, dict[Link, asyncio.StreamWriter]] = {}
        self._outboxes: dict[str, deque[Packet]] = {}
        self._actors: dict[str, Any] = {}
        self._serial = count()
        self._tasks: set[asyncio.Task[None]] = set()

    async def open(self) -> None:
        listener = sockets.listen(self._place, sockets.RELAY)
        self._server = await asyncio.start_unix_server(self._on_dial, sock=listener, backlog=4096)
        self._spawn(self._keep_alive())

    async def deliver(self, sender: str, packets: list[Packet]) -> None:
        writers = self._writers.setdefault(sender, {})
        for link, content in packets:
            if isinstance(content, str):
                connection = sockets.dial(self._place, self._place.node, content)
                reader, writers[link] = await asyncio.open_unix_connection(sock=connection)
                self._spawn(self._pump(sender, link, reader))
            elif link not in writers:
                if content is not None:
                    self._post(sender, (link, None))
            elif content is None:
                writers.pop(link).close()
            else:
                writers[link].write(content)

    async def _keep_alive(self) -> None:
        """Only sending tells that a node has died, or has given up on a link, while we wait for its answer."""
        while True:
            await asyncio.sleep(_KEEP_ALIVE_SECONDS)
            for node, writers in self._writers.items():
                if node not in self._outboxes:
                    for link in writers:
                        self._post(node, (link, b""))

    async def _on_dial(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        length = await reader.readexactly(4)
        (dial,) = Unframer().feed(length + await reader.readexactly(struct.unpack("<I", length)[0]))
        assert isinstance(dial, Dial)
        link = (self._place.node, next(self._serial))
        self._writers.setdefault(dial.node, {})[link] = writer
        self._post(dial.node, (link, dial.socket))
        await self._pump(dial.node, link, reader)

    async def _pump(self, node: str, link: Link, reader: asyncio.StreamReader) -> None:
        with suppress(ConnectionError):
            while data := await reader.read(_CHUNK):
                self._post(node, (link, data))
        if writer := self._writers[node].pop(link, None):
            writer.close()
            self._post(node, (link, None))

    def _post(self, node: str, packet: Packet) -> None:
        if node not in self._outboxes:
            self._outboxes[node] = deque()
            self._spawn(self._send(node))
        self._outboxes[node].append(packet)

    async def _send(self, node: str) -> None:
        outbox = self._outboxes[node]
        try:
            if node not in self._actors:
                self._actors[node] = await asyncio.to_thread(ray.get_actor, relay_name(node))
            while outbox:
                packets, size = [], 0
                while outbox and size < _MOST_PER_CALL:
                    packets.append(outbox.popleft())
                    size += len(packets[-1][1] or b"")
                await self._actors[node].deliver.remote(self._place.node, packets)
        except (ray.exceptions.RayError, ValueError) as error:
            logging.warning("%s cannot reach %s: %s", self._place.node, node, error)
            while self._writers[node]:
                self._writers[node].popitem()[1].close()
        del self._outboxes[node]

    def _spawn(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
