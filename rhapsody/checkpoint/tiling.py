"""How the ranks' blocks make up global arrays, and how those are cut for another number of ranks."""

from bisect import bisect_left, bisect_right
from math import prod

from rhapsody.messages.checkpoints import Block, Cut

Layout = list[dict[str, Block]]
"""Each rank's blocks, by name."""


def flaw_of(layout: Layout) -> str:
    """Empty if the blocks cover each array once."""
    for rank, blocks in enumerate(layout):
        if odd := sorted(blocks.keys() ^ layout[0].keys()):
            has, lacks = (rank, 0) if odd[0] in blocks else (0, rank)
            return (
                f"{odd[0]!r} is a Shard on rank {has} and not on rank {lacks}. A rank with no part saves an empty one"
            )
    for name in layout[0]:
        if flaw := _flaw_of_array([blocks[name] for blocks in layout]):
            return f"the shards of {name!r} {flaw}"
    return ""


def split_axes(layout: Layout, before: dict[str, int]) -> dict[str, int]:
    """The first axis along which each array is split. One that a rank holds whole keeps the axis it had `before`."""
    axes = {}
    for name, first in layout[0].items():
        usual = before.get(name, 0)
        axes[name] = _split_axis([blocks[name] for blocks in layout], usual if usual < len(first.shape) else 0)
    return axes


def cuts_for(layout: Layout, axes: dict[str, int], ranks: int) -> list[dict[str, Cut]]:
    """For each new rank, as `numpy.array_split` would."""
    cuts: list[dict[str, Cut]] = [{} for _ in range(ranks)]
    for name, axis in axes.items():
        shape = layout[0][name].shape
        each, longer = divmod(shape[axis], ranks)
        edges = [rank * each + min(rank, longer) for rank in range(ranks + 1)]
        for rank in range(ranks):
            offset = _with((0,) * len(shape), axis, edges[rank])
            cuts[rank][name] = Cut(offset, _with(shape, axis, edges[rank + 1] - edges[rank]), {})
        for holder, blocks in enumerate(layout):
            if prod((block := blocks[name]).size):
                start, end = block.offset[axis], block.offset[axis] + block.size[axis]
                for rank in range(bisect_right(edges, start) - 1, bisect_left(edges, end)):
                    cuts[rank][name].holders[holder] = block
    return cuts


def _flaw_of_array(blocks: list[Block]) -> str:
    first = blocks[0]
    for rank, block in enumerate(blocks):
        if (block.shape, block.dtype) != (first.shape, first.dtype):
            return (
                f"disagree: rank 0 has {first.dtype} of shape {first.shape}, rank {rank} {block.dtype} of {block.shape}"
            )
    axis = _split_axis(blocks, 0)
    open_blocks: list[tuple[int, Block]] = []
    for rank, block in sorted(enumerate(blocks), key=lambda entry: entry[1].offset[axis]):
        open_blocks = [(r, b) for r, b in open_blocks if b.offset[axis] + b.size[axis] > block.offset[axis]]
        for other, theirs in open_blocks:
            if _overlap(block, theirs):
                where = tuple(map(max, block.offset, theirs.offset))
                return f"overlap: ranks {min(rank, other)} and {max(rank, other)} both hold index {where}"
        open_blocks.append((rank, block))
    if (held := sum(prod(block.size) for block in blocks)) < prod(first.shape):
        return f"leave a gap: they hold {held:,} of the {prod(first.shape):,} elements of shape {first.shape}"
    return ""


def _split_axis(blocks: list[Block], usual: int) -> int:
    filled = [block for block in blocks if prod(block.size)]
    for some in (filled, blocks):
        for axis, whole in enumerate(blocks[0].shape):
            if any(block.size[axis] != whole for block in some):
                return axis
    return usual


def _overlap(one: Block, other: Block) -> bool:
    sides = zip(one.offset, one.size, other.offset, other.size, strict=True)
    return all(max(a, b) < min(a + a_size, b + b_size) for a, a_size, b, b_size in sides)


def _with(numbers: tuple[int, ...], axis: int, value: int) -> tuple[int, ...]:
    return (*numbers[:axis], value, *numbers[axis + 1 :])
