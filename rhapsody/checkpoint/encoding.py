"""From a state to the image of its file."""

import os
import sys
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from math import isfinite
from typing import Any

import numpy as np

from rhapsody.checkpoint import arrays, image
from rhapsody.checkpoint.shard import WAS_PICKLED, Shard
from rhapsody.client import failures, pickling
from rhapsody.errors import SpecError
from rhapsody.messages.checkpoints import Block

_ATOMS = frozenset({bool, int, float, str, bytes, type(None)})
_MOST_DEPTH = 64
_LONGEST_TEXT = 1024
_BYTES_PER_THREAD, _MOST_THREADS = 16 << 20, 8


class Encoded:
    """Refers to the state's own arrays until `write` has copied them."""

    def __init__(self, state: object) -> None:
        self.blocks: dict[str, Block] = {}
        self._values: dict[str, Any] = {}
        structure, entries, end = self._node(state, ()), {}, 0
        stored = {name: arrays.as_stored(value) for name, value in self._values.items()}
        # The format allows no padding between arrays. In this order each is aligned all the same.
        for name in sorted(stored, key=lambda name: -_alignment(stored[name][2])):
            dtype, shape, size = stored[name]
            entries[name] = image.Entry(dtype, shape, (end, end := end + size))
        self._entries, self._header = entries, image.header_of(entries, structure)
        if len(self._header) > image.MOST_HEADER_BYTES:
            raise SpecError(f"the state has too many pieces for one file: {len(entries):,}. Join small arrays")
        self.size = len(self._header) + end

    def write(self, buffer: arrays.Bytes) -> None:
        start = len(self._header)
        buffer[:start] = np.frombuffer(self._header, np.uint8)
        copies = []
        for name, entry in self._entries.items():
            if len(target := buffer[start + entry.data_offsets[0] : start + entry.data_offsets[1]]):
                if (source := arrays.flat_bytes(self._values[name])) is None:
                    arrays.copy_into(target, self._values[name])
                else:
                    copies.append((target, source))
        _copy_all(copies)

    def _node(self, value: Any, path: tuple[object, ...]) -> image.Node:
        if _is_plain(value):
            return image.Plain(value)
        if len(path) > _MOST_DEPTH:
            raise SpecError(f"{_shown(path[:3])} contains itself, or is nested more than {_MOST_DEPTH} deep")
        if type(value) is Shard:
            return self._part(value, path)
        if type(value) in (list, tuple) and not _ATOMS.issuperset(map(type, value)):
            return image.Items([self._node(item, (*path, n)) for n, item in enumerate(value)], type(value) is tuple)
        if type(value) in (dict, OrderedDict):
            return self._mapping(value, path)
        return self._array(value, path) or self._pickled(value, path)

    def _mapping(self, value: dict[Any, Any], path: tuple[object, ...]) -> image.Mapping:
        keys = list(value)
        are_plain = all(type(key) is str and _is_plain(key) for key in keys)
        values = [self._node(item, (*path, key)) for key, item in value.items()]
        mapping = image.Mapping(keys if are_plain else self._pickled(keys, (*path, "(keys)")), values)
        if type(value) is OrderedDict:
            mapping.attributes = self._pickled(vars(value), (*path, "(attributes)"))
        return mapping

    def _part(self, shard: Shard, path: tuple[object, ...]) -> image.Part:
        if (array := self._array(shard.array, path)) is None:
            raise SpecError(f"{_shown(path)} is a Shard of something else than a dense array of plain data")
        self.blocks[array.name] = Block(str(shard.array.dtype), shard.offset, array.shape, shard.shape)
        return image.Part(array, shard.offset, shard.shape)

    def _array(self, value: Any, path: tuple[object, ...]) -> image.Array | None:
        if array := arrays.describe(value, self._name(path)):
            self._values[array.name] = value
        return array

    def _pickled(self, value: object, path: tuple[object, ...]) -> image.Pickled:
        if isinstance(value, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
            raise SpecError(f"{_shown(path)} is a DTensor. Save an rh.Shard of its to_local(), or its full_tensor()")
        WAS_PICKLED.set(False)
        try:
            pickled = pickling.dumps(value)
        except Exception as error:
            raise SpecError(f"{_shown(path)} cannot be pickled: {failures.summary(error)}") from error
        # It would come back as rank 0's at another size.
        if WAS_PICKLED.get():
            raise SpecError(f"{_shown(path)} has a Shard inside a {type(value).__name__}. Put it in a dict or a list")
        self._values[name := self._name(path)] = np.frombuffer(pickled, np.uint8)
        return image.Pickled(name)

    def _name(self, path: tuple[object, ...]) -> str:
        name = "/".join(map(str, path)).encode(errors="backslashreplace").decode() or "state"
        while name in self._values or name == image.RESERVED_NAME:
            name += "'"
        return name


def _copy_all(copies: list[tuple[arrays.Bytes, arrays.Bytes]]) -> None:
    """On all of the rank's cores, since one cannot keep the memory busy."""
    size = sum(len(target) for target, _ in copies)
    threads = min(len(os.sched_getaffinity(0)), size // _BYTES_PER_THREAD, _MOST_THREADS)
    if threads < 2:
        for target, source in copies:
            np.copyto(target, source)
        return
    most = -(size // -threads)
    pieces = [(to[at : at + most], of[at : at + most]) for to, of in copies for at in range(0, len(to), most)]
    with ThreadPoolExecutor(threads, "rhapsody copy") as pool:
        list(pool.map(np.copyto, *zip(*pieces, strict=True)))


def _is_plain(value: object) -> bool:
    """Whether JSON has it exactly."""
    if type(value) is str:
        return len(value) <= _LONGEST_TEXT and value.isprintable()
    if type(value) is int:
        return abs(value) < 2**63
    return value is None or type(value) is bool or (type(value) is float and isfinite(value))


def _alignment(size: int) -> int:
    return min(size & -size or image.ALIGNMENT, image.ALIGNMENT)


def _shown(path: tuple[object, ...]) -> str:
    return "state" + "".join(f"[{key!r:.40}]" for key in path)
