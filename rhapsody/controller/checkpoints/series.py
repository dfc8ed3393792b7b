"""One task's steps, and which of them are worth their memory. It does no I/O."""

from dataclasses import dataclass, field
from pathlib import Path

from rhapsody.messages.checkpoints import Block, Key


@dataclass(slots=True, eq=False)
class Buffer:
    name: str
    node: str
    capacity: int
    writer: tuple[int, int] | None
    """The attempt and rank that may fill it again. None for a partner's copy."""
    is_read: bool = False


@dataclass(slots=True, eq=False)
class Part:
    size: int
    blocks: dict[str, Block]
    copies: list[Buffer]
    crc32: int = 0


@dataclass(slots=True, eq=False)
class Step:
    key: Key
    attempt: int
    parts: dict[int, Part] = field(default_factory=dict)
    serial: int = 0
    axes: dict[str, int] = field(default_factory=dict)
    path: Path | None = None
    """Once it is durable."""
    is_copied: bool = False
    """Each part has a copy on another node, as far as there is room."""
    transfers: int = 0
    trouble: str = ""
    """Why it could not be made durable."""

    @property
    def number(self) -> int:
        return self.key[1]

    @property
    def layout(self) -> list[dict[str, Block]]:
        return [self.parts[rank].blocks for rank in range(len(self.parts))]

    @property
    def is_in_memory(self) -> bool:
        return all(part.copies for part in self.parts.values())

    @property
    def is_whole(self) -> bool:
        return self.path is not None or self.is_in_memory


class Series:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        """Those that all ranks have saved, from the oldest on."""
        self.pending: dict[Key, Step] = {}
        self.latest: dict[int, Key] = {}
        """By rank, in this attempt."""
        self.released: list[Buffer] = []
        """For the caller to reuse or drop."""
        self.left_out: Key | None = None
        """The first step of this attempt that some rank has saved, and another has gone past."""
        self._frontier: Key = (-1, -1, -1)

    @property
    def newest(self) -> Step | None:
        return next((step for step in reversed(self.steps) if step.is_whole), None)

    def add(self, attempt: int, rank: int, key: Key, part: Part) -> Step | None:
        """Gives the step, unless some rank has gone past it without saving it."""
        self.latest[rank] = key
        for skipped in [step for step in self.pending.values() if step.key < key and rank not in step.parts]:
            self.give_up(skipped)
            self.left_out = self.left_out or skipped.key
        if key > self._frontier:
            self._frontier, self.pending[key] = key, Step(key, attempt)
        if (step := self.pending.get(key)) is None:
            self.released += part.copies
            self.left_out = self.left_out or key
        else:
            step.parts[rank] = part
        return step

    def complete(self, step: Step, serial: int) -> None:
        step.serial = serial
        self.steps.append(self.pending.pop(step.key))

    def give_up(self, step: Step) -> None:
        self.release(self.pending.pop(step.key))

    def skip_a_step(self, rank: int) -> bool:
        """For a rank that is far ahead of its peers. Its oldest step stays, or none might ever become whole."""
        ahead = [step for step in self.pending.values() if rank in step.parts]
        if len(ahead) > 1:
            self.give_up(ahead[-1])
        return len(ahead) > 1

    def end_attempt(self) -> None:
        for step in list(self.pending.values()):
            self.give_up(step)
        self.latest, self.left_out, self._frontier = {}, None, (-1, -1, -1)

    def tidy(self) -> None:
        """Memory keeps the newest step, and the newest that would outlive a node if storage has none as new."""
        newest, is_safe = self.newest, False
        for step in reversed(self.steps):
            is_wanted = step is newest or (step.is_copied and not is_safe and step.path is None and step.is_in_memory)
            is_safe = is_safe or (step.is_copied and step.is_in_memory) or step.path is not None
            if not (is_wanted or step.transfers):
                self.release(step)
        self.steps = [step for step in self.steps if step.transfers or step.is_whole]

    def release(self, step: Step) -> None:
        for part in step.parts.values():
            self.released += part.copies
            part.copies = []

    def on_node_lost(self, node: str) -> None:
        for step in (*self.steps, *self.pending.values()):
            for part in step.parts.values():
                self.released += [buffer for buffer in part.copies if buffer.node == node]
                part.copies = [buffer for buffer in part.copies if buffer.node != node]
        for step in list(self.pending.values()):
            if not step.is_in_memory:
                self.give_up(step)
        if newest := self.newest:
            newest.is_copied = False
