"""From the parts of a step to one rank's state."""

from collections import OrderedDict
from collections.abc import Iterator
from math import prod
from typing import Any

import numpy as np

from rhapsody.checkpoint import arrays, image
from rhapsody.checkpoint.arrays import Bytes
from rhapsody.checkpoint.shard import Shard
from rhapsody.checkpoint.sources import Range, Reader
from rhapsody.client import pickling
from rhapsody.messages.checkpoints import Block, Cut, Found


class _File:
    def __init__(self, read: Reader) -> None:
        self.read = read
        self._start = 8 + int.from_bytes(read([(0, 8)])[0].tobytes(), "little")
        self._entries, self.structure = image.parse_header(read([(8, self._start)])[0].tobytes())

    def range_of(self, name: str) -> Range:
        start, end = self._entries[name].data_offsets
        return self._start + start, self._start + end


class Loaded:
    """Reads all that the rank needs. Only `state` runs code of the user's."""

    def __init__(self, found: Found, readers: dict[int, Reader]) -> None:
        files = {rank: _File(read) for rank, read in readers.items()}
        home, self._cuts = files[found.home], found.cuts or {}
        self._structure = home.structure
        leaves = {leaf.name: leaf for leaf in _leaves(home.structure)}
        whole = [name for name in leaves if name not in self._cuts]
        self._data = dict(zip(whole, home.read([*map(home.range_of, whole)]), strict=True))
        blocks: dict[str, Bytes] = {}
        for name, cut in self._cuts.items():
            array = leaves[name]
            assert isinstance(array, image.Array)
            blocks[name] = np.empty((*cut.size, arrays.item_size(array)), np.uint8)
        for rank, file in files.items():
            _gather(file, rank, self._cuts, blocks)
        self._data |= {name: block.reshape(-1) for name, block in blocks.items()}

    def state(self) -> Any:
        return self._value(self._structure)

    def _value(self, node: image.Node) -> Any:
        match node:
            case image.Plain():
                return node.value
            case image.Pickled():
                return pickling.loads(self._data[node.name].tobytes())
            case image.Array():
                return arrays.from_bytes(self._data[node.name], node, node.shape)
            case image.Part(array):
                cut = self._cuts.get(array.name) or Cut(node.offset, array.shape, {})
                return Shard(arrays.from_bytes(self._data[array.name], array, cut.size), cut.offset, node.shape)
            case image.Items():
                return (tuple if node.is_tuple else list)(map(self._value, node.items))
        keys = node.keys if isinstance(node.keys, list) else self._value(node.keys)
        items = zip(keys, map(self._value, node.values), strict=True)
        if node.attributes is None:
            return dict(items)
        vars(ordered := OrderedDict(items)).update(self._value(node.attributes))
        return ordered


def _leaves(node: object) -> Iterator[image.Array | image.Pickled]:
    match node:
        case image.Array() | image.Pickled():
            yield node
        case image.Part():
            yield node.array
        case image.Items():
            for item in node.items:
                yield from _leaves(item)
        case image.Mapping():
            for member in (node.keys, node.attributes, *node.values):
                yield from _leaves(member)


def _gather(file: _File, rank: int, cuts: dict[str, Cut], blocks: dict[str, Bytes]) -> None:
    """Copies what one old rank holds of each new block. It reads only the rows that the two share."""
    ranges, moves = [], []
    for name, cut in cuts.items():
        if (theirs := cut.holders.get(rank)) and blocks[name].size:
            there, here = _shared(theirs, cut)
            row = (*theirs.size[1:], blocks[name].shape[-1])
            start, _ = file.range_of(name)
            ranges.append((start + there[0].start * prod(row), start + there[0].stop * prod(row)))
            moves.append((blocks[name][here], row, (slice(None), *there[1:])))
    for (target, row, within), data in zip(moves, file.read(ranges), strict=True):
        target[...] = data.reshape(-1, *row)[within]


def _shared(block: Block, cut: Cut) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Where their overlap lies in each."""
    there, here = [], []
    for old, old_size, new, new_size in zip(block.offset, block.size, cut.offset, cut.size, strict=True):
        start, end = max(old, new), min(old + old_size, new + new_size)
        there.append(slice(start - old, end - old))
        here.append(slice(start - new, end - new))
    return tuple(there), tuple(here)
