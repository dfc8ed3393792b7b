"""Checkpoints: from a rank to the controller, and from there to the nodes' daemons."""

from msgspec import Struct

from rhapsody.messages.control import Question
from rhapsody.messages.evidence import Evidence

Key = tuple[int, int, int]
"""Orders an attempt's saves: how often its step has gone down, the step, and how often that has been saved before."""


class Block(Struct, frozen=True):
    """Where a `Shard` lies in its global array."""

    dtype: str
    offset: tuple[int, ...]
    size: tuple[int, ...]
    shape: tuple[int, ...]


class RankQuestion(Question):
    """A rank's tickets go up. One that asks again has given up its last question."""

    task: int
    attempt: int
    rank: int
    process: int


class ReserveBuffer(RankQuestion):
    """The answer is a `Buffers`."""

    size: int
    is_tight: bool = False
    """The node had no memory for the last one."""


class Buffers(Struct):
    name: str
    capacity: int
    own: list[str]
    """All that the rank may get again."""


class PartSaved(RankQuestion):
    """The answer is the `Buffers` that the rank should make ready for its next save, if any."""

    key: Key
    size: int
    blocks: dict[str, Block] | None
    """None if they are those of its last save."""
    evidence: Evidence | None


class AwaitDurable(RankQuestion):
    """About the rank's last save."""


class FindStep(RankQuestion):
    """The answer is a `Found`, or None."""


class Source(Struct):
    """The nearest copy of a rank's part: a buffer on a node, or without a node the path of a file."""

    node: str
    name: str
    size: int


class Cut(Struct):
    """A rank's block of an array that other ranks have saved, and those among them that hold some of it."""

    offset: tuple[int, ...]
    size: tuple[int, ...]
    holders: dict[int, Block]


class Found(Struct):
    step: int
    home: int
    """The rank whose part has the state's structure, and the values that are no `Shard`."""
    sources: dict[int, Source]
    cuts: dict[str, Cut] | None
    """None at the same size."""


class CopyPart(Question):
    """From another node's memory. The answer is whether that node has given all of it."""

    source: Source
    buffer: str


class FlushPart(Question):
    """The answer is the CRC-32."""

    buffer: str
    size: int
    path: str


class CheckPart(Question):
    """The answer is what is wrong with the file, if anything."""

    path: str
    size: int
    crc32: int


class ReadPart(Question):
    """The answer is None if the buffer is gone."""

    buffer: str
    offset: int
    length: int


class DropBuffer(Question):
    buffer: str
    is_read: bool
    """Restored arrays may lie in it."""
