"""The blocking end of a link, for workers and clients."""

import select
import socket
from collections.abc import Iterator

from rhapsody.messages.base import Message
from rhapsody.wire.frames import READ_SIZE, Unframer, frame

_PEEK = int(socket.MSG_PEEK | socket.MSG_DONTWAIT)


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        sock.settimeout(None)  # whatever the user's `socket.setdefaulttimeout` is
        self.socket = sock
        self._unframer = Unframer()

    def send(self, message: Message) -> None:
        self.socket.sendall(frame(message), socket.MSG_NOSIGNAL)

    def receive(self) -> list[Message] | None:
        """One read's worth of messages, or None at the end of the link."""
        try:
            data = self.socket.recv(READ_SIZE)
        except ConnectionError:
            return None
        return self._unframer.feed(data) if data else None

    def peek(self, most: int) -> bytes:
        """What has arrived, left in the socket. Empty unless it starts with a frame."""
        return self.socket.recv(most, _PEEK) if self._unframer.is_between_frames() else b""

    def __iter__(self) -> Iterator[Message]:
        # A thread that waits in `recv` is also woken, for nothing, when the peer reads what it has sent.
        arrival = select.poll()
        arrival.register(self.socket, select.POLLIN)
        while arrival.poll() and (messages := self.receive()) is not None:
            yield from messages
