"""Messages as bytes: a length, then MessagePack."""

import struct
from collections.abc import Callable, Iterator
from functools import reduce
from operator import or_

from msgspec import msgpack

from rhapsody.messages import checkpoints, control, power, records, services, store, tasks, watch
from rhapsody.messages.base import Message

READ_SIZE = 1 << 16

_LENGTH = struct.Struct("<I")


def _message_types() -> Iterator[type]:
    for module in (checkpoints, control, power, records, services, store, tasks, watch):
        for value in vars(module).values():
            if isinstance(value, type) and issubclass(value, Message):
                yield value


_encode = msgpack.Encoder().encode
_decode: Callable[[bytes | bytearray], Message] = msgpack.Decoder(reduce(or_, _message_types())).decode


def frame(message: Message) -> bytes:
    body = _encode(message)
    return _LENGTH.pack(len(body)) + body


def first_message(data: bytes) -> tuple[Message, int] | None:
    """The message with which `data` starts, if it is whole, and the length of its frame."""
    end = 4 + int.from_bytes(data[:4], "little")
    return (_decode(data[4:end]), end) if end <= len(data) else None


class Unframer:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def is_between_frames(self) -> bool:
        return not self._buffer

    def feed(self, data: bytes) -> list[Message]:
        """The messages that `data` completes."""
        buffer = self._buffer
        buffer += data
        messages = []
        start, size = 0, len(buffer)
        while start + 4 <= size:
            end = start + 4 + _LENGTH.unpack_from(buffer, start)[0]
            if end > size:
                break
            messages.append(_decode(buffer[start + 4 : end]))
            start = end
        del buffer[:start]
        return messages
