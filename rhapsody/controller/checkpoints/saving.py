"""What the ranks of one task ask while they save."""

import time
from collections.abc import Callable, Iterable

from msgspec import msgpack

from rhapsody.checkpoint import tiling
from rhapsody.controller.checkpoints.levels import Levels
from rhapsody.controller.checkpoints.series import Buffer, Part, Step
from rhapsody.errors import RhapsodyError, SpecError
from rhapsody.messages.allocation import Grant
from rhapsody.messages.checkpoints import Block, Buffers, Key, PartSaved, ReserveBuffer
from rhapsody.specs.units import count, format_size

PEERS_SECONDS = 600.0
"""How long `wait` waits for ranks that do not save."""


class Saving:
    """For one attempt. `others` gives the levels of all tasks, which share the nodes' memory."""

    def __init__(self, levels: Levels, grant: Grant, attempt: int, others: Callable[[], Iterable[Levels]]) -> None:
        self.is_over = self.has_saved_a_step = False
        self.processes: dict[int, int] = {}
        """By rank."""
        self.awaited: dict[int, tuple[Key, float]] = {}
        """The ranks that wait for their peers' parts: of which step, and since when."""
        self._levels, self._grant, self._attempt, self._others = levels, grant, attempt, others
        self._blocks: dict[int, dict[str, Block]] = {}
        self._flaws: dict[Key, str] = {}
        levels.pool.begin(attempt)

    def end(self) -> None:
        levels = self._levels
        if levels.series.latest and not self.has_saved_a_step and len(levels.series.latest) < len(self._grant):
            levels.say(
                f"has made no checkpoint: a step counts once every rank has saved it, and {self.missing()} did not"
            )
        self.is_over = True
        levels.pool.begin(0)
        levels.series.end_attempt()
        levels.advance()

    async def reserve(self, question: ReserveBuffer) -> Buffers:
        levels, rank, size = self._levels, question.rank, question.size
        nodes, pool, node = levels.nodes, levels.pool, self._grant[rank].node
        if unused := pool.filling.pop(rank, None):
            (pool.drop if question.is_tight else pool.take_back)(unused)
        ceiling = nodes.used[node] if question.is_tight else None
        while not (buffer := pool.reuse(rank, size) or self._new_buffer(rank, size, ceiling)):
            lacks_memory = pool.may_grow(rank, size)
            if lacks_memory and size < nodes.limit(node) and any(other.give_memory(node) for other in self._others()):
                continue
            if levels.series.skip_a_step(rank):
                levels.advance()
                continue
            is_moving = any(other.is_flushing or other.is_copying for other in self._others())
            if not is_moving or size >= nodes.limit(node):
                raise RhapsodyError(self._shortage(node, size, question.is_tight))
            await self._change()
        pool.filling[rank] = buffer
        if question.is_tight:
            await nodes.dropped(node)
        return pool.describe(rank, buffer)

    def saved(self, question: PartSaved) -> Buffers | None:
        levels, rank = self._levels, question.rank
        if question.blocks is not None:
            self._blocks[rank] = question.blocks
        if question.evidence and not levels.series.steps:
            levels.origin.evidence = msgpack.encode(question.evidence)
        part = Part(question.size, self._blocks[rank], [levels.pool.filling.pop(rank)])
        pending = len(levels.series.pending)
        step = levels.series.add(self._attempt, rank, question.key, part)
        try:
            if step and len(step.parts) == len(self._grant):
                self._complete(step)
        finally:
            if levels.series.released or len(levels.series.pending) != pending or len(self._grant) == 1:
                levels.advance()
        return levels.pool.prepare_spare(rank, self._grant[rank].node, question.size)

    async def wait(self, rank: int) -> None:
        series = self._levels.series
        if (key := series.latest.get(rank)) is None:
            return
        self.awaited[rank] = key, time.monotonic()
        try:
            while key in series.pending:
                if time.monotonic() - self.awaited[rank][1] > PEERS_SECONDS:
                    raise RhapsodyError(f"{self.missing(key)} did not save step {key[1]} within {PEERS_SECONDS:g} s")
                await self._change()
        finally:
            del self.awaited[rank]
        if series.steps and series.steps[-1].trouble:
            self._levels.try_again()
        while True:
            ours = [step for step in series.steps if step.attempt == self._attempt and step.key >= key]
            if any(step.path for step in ours) and not self._levels.is_flushing:
                return
            if key in self._flaws:
                raise SpecError(self._flaws[key])
            if not ours:
                raise RhapsodyError(f"step {key[1]} is no checkpoint: every rank must save it, and one has not")
            if ours[-1].trouble:
                raise RhapsodyError(ours[-1].trouble)
            await self._change()

    def missing(self, key: Key | None = None) -> str:
        """The ranks that have not saved this step, or any."""
        series = self._levels.series
        present = series.pending[key].parts if key in series.pending else series.latest
        ranks = [rank for rank in range(len(self._grant)) if rank not in present]
        return f"rank {ranks[0]}" + (f" and {count(len(ranks) - 1, 'other')}" if len(ranks) > 1 else "")

    def _complete(self, step: Step) -> None:
        series, layout = self._levels.series, step.layout
        before = series.newest
        if before and before.layout == layout:
            step.axes = before.axes
        elif flaw := tiling.flaw_of(layout):
            series.give_up(step)
            self._flaws = {step.key: f"step {step.number} is not saved: {flaw}"}
            raise SpecError(self._flaws[step.key])
        else:
            step.axes = tiling.split_axes(layout, before.axes if before else {})
        self._levels.serial += 1
        series.complete(step, self._levels.serial)
        self.has_saved_a_step = True

    def _new_buffer(self, rank: int, size: int, ceiling: int | None) -> Buffer | None:
        """Under a `ceiling`, only in place of other buffers."""
        levels, node = self._levels, self._grant[rank].node
        if not levels.pool.may_grow(rank, size) or (ceiling is not None and levels.nodes.used[node] >= ceiling):
            return None
        return levels.pool.grow(rank, node, size)

    async def _change(self) -> None:
        await self._levels.nodes.change()
        if self.is_over:
            raise RhapsodyError("this attempt is over")

    def _shortage(self, node: str, size: int, is_tight: bool) -> str:
        nodes = self._levels.nodes
        wanted = f"a state of {format_size(size)} is too big for the memory of {node}"
        if is_tight:
            return f"{wanted}, or for its /dev/shm. Save less, or spread it over more nodes"
        limit, used = format_size(nodes.limit(node)), format_size(nodes.used[node])
        return f"{wanted}: checkpoints may take {limit}, which is half, and have {used}. Save less, or use more nodes"
