"""`Shard`."""

from contextvars import ContextVar
from dataclasses import dataclass
from operator import index
from typing import Any

from rhapsody.errors import SpecError

WAS_PICKLED = ContextVar("a Shard was pickled", default=False)


@dataclass(frozen=True, init=False, eq=False)
class Shard:
    """A rank's block of a global array: the NumPy array or torch tensor, where it begins, and the global shape."""

    array: Any
    offset: tuple[int, ...]
    shape: tuple[int, ...]

    def __init__(self, array: Any, offset: Any, shape: Any) -> None:
        """A number in place of a tuple is for the first axis, and the block has all of the others."""
        if not (size := tuple(getattr(array, "shape", ()))) or not hasattr(array, "dtype"):
            raise SpecError(f"a Shard takes a NumPy array or torch tensor with at least one axis, not {array!r:.80}")
        offset, shape = _numbers("offset", offset, (0,) * len(size)), _numbers("shape", shape, size)
        if any(not 0 <= start <= whole - part for start, part, whole in zip(offset, size, shape, strict=True)):
            raise SpecError(f"a Shard of shape {size} at offset {offset} does not lie within its global shape {shape}")
        vars(self).update(array=array, offset=offset, shape=shape)

    def __reduce__(self) -> tuple[object, ...]:
        WAS_PICKLED.set(True)
        return Shard, (self.array, self.offset, self.shape)


def _numbers(name: str, given: Any, usual: tuple[int, ...]) -> tuple[int, ...]:
    try:
        numbers = tuple(map(index, given)) if hasattr(given, "__len__") else (index(given), *usual[1:])
    except TypeError:
        numbers = ()
    if len(numbers) != len(usual):
        raise SpecError(f"a Shard's {name} takes a whole number for each of its {len(usual)} axes, not {given!r:.80}")
    return numbers
