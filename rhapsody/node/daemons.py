"""The processes that a node starts on first use: its daemons, and the one that hosts Ray."""

import asyncio
import os
import socket
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import json

from rhapsody.errors import RhapsodyError
from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.control import RayUp
from rhapsody.node.child import Child, python
from rhapsody.wire import sockets
from rhapsody.wire.channel import Channel
from rhapsody.wire.ray_settings import ray_settings, token_path

RAY_START_SECONDS = 300


class Daemon:
    """Its sockets are ours, so clients can connect before it is up, and while it is replaced."""

    def __init__(self, place: Place, name: str, entry: str, most_deaths: int = 10) -> None:
        self._place, self._name, self._entry, self._most_deaths = place, name, entry, most_deaths
        self._loop = asyncio.get_running_loop()
        self._listener = sockets.listen(place, name)
        self._ports: dict[str, socket.socket] = {}
        self._news: dict[str, Message] = {}
        self._link: tuple[Channel, socket.socket] | None = None
        self._deaths = 0
        self._loop.add_reader(self._listener, self._start)

    def publish(self, topic: str, message: Message) -> None:
        """A new process gets the latest on each topic."""
        self._news[topic] = message
        if self._link:
            self._link[0].send(message)

    def url(self, name: str, ip: str) -> str:
        """Of an HTTP port, which is opened the first time."""
        if name not in self._ports:
            self._ports[name] = socket.create_server((ip, 0), backlog=socket.SOMAXCONN)
            if self._link:
                self._hand_over(name)
            else:
                self._loop.add_reader(self._ports[name], self._start)
        return f"http://{ip}:{self._ports[name].getsockname()[1]}"

    def _start(self) -> None:
        for listener in (self._listener, *self._ports.values()):
            self._loop.remove_reader(listener)
        (ours, theirs), (ports, their_ports) = socket.socketpair(), socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, their_ports:
            fds = (self._listener.fileno(), theirs.fileno(), their_ports.fileno())
            argv = python("rhapsody.node.daemon_main", self._entry, json.encode(self._place).decode(), *fds)
            Child(argv, self._on_exit, pass_fds=fds, cwd="/")
        self._link = Channel(ours, lambda *_: None, lambda _: None), ports
        for message in self._news.values():
            self._link[0].send(message)
        for name in self._ports:
            self._hand_over(name)

    def _hand_over(self, name: str) -> None:
        assert self._link
        with suppress(ConnectionError):  # its successor gets it
            socket.send_fds(self._link[1], [name.encode()], [self._ports[name].fileno()])

    def _on_exit(self, returncode: int) -> None:
        assert self._link
        self._link[1].close()
        self._deaths += 1
        self._loop.call_later(60, self._forgive)
        if self._deaths > self._most_deaths:
            raise RhapsodyError(f"the {self._name} on {self._place.node} has died {self._deaths} times in a minute")
        if os.path.isdir(self._place.scratch):  # or the keeper is clearing up
            self._start()
        else:
            self._link = None

    def _forgive(self) -> None:
        self._deaths -= 1


class RayDaemon:
    """Ray's head, unless there is a `head_address` to join. On one machine it listens on loopback alone."""

    def __init__(self, place: Place, ip: str = "127.0.0.1", head_address: str = "", token: str = "") -> None:
        self.token = token or os.urandom(32).hex()
        self.ip = ip
        self.on_end: Callable[[], None] = lambda: None
        """Called when a Ray that was up has ended."""
        self._arguments = (json.encode(place).decode(), ip, head_address)
        self._place = place
        self._address: asyncio.Future[str] | None = None

    async def start(self) -> str:
        if self._address is None:
            self._address = self._spawn()
        try:
            return await asyncio.wait_for(asyncio.shield(self._address), RAY_START_SECONDS)
        except TimeoutError:
            raise RhapsodyError(f"Ray did not start on {self._place.node} in {RAY_START_SECONDS} s") from None

    def environment(self) -> dict[str, str]:
        """For a process that starts Ray. A user's own settings could point at another cluster or turn off the token."""
        if not (path := Path(token_path(self._place))).exists():
            path.touch(0o600)
            path.write_text(self.token)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        return inherited | ray_settings(self._place)

    def _spawn(self) -> "asyncio.Future[str]":
        address: asyncio.Future[str] = asyncio.get_running_loop().create_future()

        def on_up(channel: Channel, messages: list[RayUp]) -> None:
            address.set_result(messages[0].address)

        def on_close(_: Channel) -> None:
            if address.done():
                self.on_end()

        def on_exit(returncode: int) -> None:
            channel.drain()
            channel.close()
            self._address = None
            if not address.done():
                address.set_exception(RhapsodyError(f"Ray did not start on {self._place.node}"))

        ours, theirs = socket.socketpair()
        channel = Channel(ours, on_up, on_close)
        with theirs:
            argv = python("rhapsody.node.ray_node", *self._arguments, theirs.fileno())
            Child(argv, on_exit, env=self.environment(), pass_fds=[theirs.fileno()], cwd="/")
        return address


def own_address(peer: str) -> str:
    """This node's address on the way to `peer`. Its name alone may resolve to loopback."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        try:
            probe.connect((peer, 9))  # only picks a route, and sends nothing
        except OSError:
            return socket.gethostbyname(socket.gethostname())
        return str(probe.getsockname()[0])
