"""The store: from a client to its node's daemon, and between daemons."""

from typing import Literal

from msgspec import Struct

from rhapsody.messages.base import Message

STORE = "the store"
"""Stands for it among the services that a task has used. No service can have this name."""
STORE_VARIABLE = "RHAPSODY_STORE_URL"
INLINE_BYTES = 64 << 10
"""A value of up to this size travels in messages. A larger one stays in a segment, on the node that wrote it."""
MOST_KEY_BYTES = 1024

Kind = Literal["bytes", "npy", "pickle"]
Refused = Literal["full", "lost", "timeout", "deadlock", "walltime"]


class Entry(Struct, array_like=True, gc=False):
    """A value, or where it is. With neither, all that is known is that the key had one."""

    kind: Kind
    data: bytes | None = None
    node: str = ""
    segment: str = ""
    size: int = 0


class Request(Message):
    """Gets exactly one `Response` with the same ticket."""

    ticket: int


class Response(Message):
    ticket: int
    entry: Entry | None = None
    refusal: Refused | None = None
    cause: str = ""


class Allocate(Request):
    """For a segment to write to. It is the client's until `Put`, or until the client hangs up."""

    size: int


class Put(Request):
    key: str
    entry: Entry | None
    """None deletes."""


class Get(Request):
    """The entry is inline, or its segment is on this node."""

    key: str
    timeout: float | None
    task: int
    rank: int
    timed: bool
    """Something else than another task could end the wait."""


class Write(Request):
    """To the key's home, or without data to the node that takes over if the home is lost."""

    key: str
    entry: Entry | None
    at_home: bool


class Look(Request):
    """To the key's home, which waits this long for it."""

    key: str
    seconds: float
    node: str


class Read(Request):
    """A part of a segment, unless that is gone."""

    segment: str
    offset: int


class Retire(Message):
    segment: str
    is_wanted: bool
    """Another node has been told of it, and may be about to read it."""


class WatchMembers(Message):
    """To the controller, which answers `Members`, and later `MemberLost`."""


class Members(Message):
    limits: dict[str, int]
    """All nodes, in the same order for everybody, and the bytes that each may hold."""
    lost: list[str]


class MemberLost(Message):
    node: str
