"""Python objects to bytes and back."""

import io
import pickle
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from importlib import import_module
from operator import attrgetter
from types import FunctionType
from typing import Any
from weakref import WeakSet

import cloudpickle

from rhapsody.journal import segments
from rhapsody.messages.values import ByRank, Exited, Value

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
"""Immutable, with no parts, and the same in every process."""

_loading = threading.local()
_originals: WeakSet[type] = WeakSet()
"""The classes that this process has sent out in snapshots."""


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    futures: list[Future[Any]] | None = None
    snapshot = False

    def reducer_override(self, obj: object) -> object:
        if isinstance(obj, Future):
            if self.futures is None:
                raise pickle.PicklingError("a future can only be passed as an argument")
            self.futures.append(obj)
            return _result, (len(self.futures) - 1,)
        if isinstance(obj, FunctionType) and is_decorated(obj):
            return _undecorated, (obj.__module__, obj.__qualname__)
        if self.snapshot and isinstance(obj, type):
            _originals.add(obj)
        return super().reducer_override(obj)


class _Unpickler(pickle.Unpickler):
    """A class that went out by value and comes back in a result would have its methods replaced by copies."""

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        if name == "_class_setstate" and module.startswith("cloudpickle"):
            return lambda cls, state: cls if cls in _originals else found(cls, state)
        return found


def dumps(value: object, futures: list[Future[Any]] | None = None, snapshot: bool = False) -> bytes:
    """Futures inside `value` are added to `futures`, and leave gaps that `loads` fills."""
    if type(value) in ATOMS:
        return pickle.dumps(value, 5)
    file = io.BytesIO()
    pickler = _Pickler(file, 5)
    pickler.futures, pickler.snapshot = futures, snapshot
    pickler.dump(value)
    return file.getvalue()


def loads(data: bytes, results: Sequence[object] = ()) -> Any:
    if results:
        _loading.results = results
        try:
            return loads(data)
        finally:
            del _loading.results
    if _originals and b"_class_setstate" in data:
        return _Unpickler(io.BytesIO(data)).load()
    return pickle.loads(data)


def load_value(value: Value, run_dir: str) -> Any:
    if isinstance(value, ByRank):
        return [load_value(part, run_dir) for part in value.values]
    if isinstance(value, Exited):
        # Imported here, since a worker that meets no command's result has no use for it.
        from rhapsody.client.completed import Completed

        return Completed(value, run_dir)
    return loads(segments.read(run_dir, value))


def with_results(data: bytes, results: list[Value], run_dir: str) -> bytes:
    """A pickle that fills its own gaps, from recorded values."""
    return pickle.dumps(_Filled(data, results, run_dir), 5)


def is_decorated(function: FunctionType) -> bool:
    """Whether its module has it under its name, inside a `Task`. Workers then import it as they would any other."""
    holder = getattr(sys.modules.get(function.__module__), function.__qualname__, None)
    is_task = type(holder).__module__ == "rhapsody.specs.task"
    return is_task and function.__module__ != "__main__" and getattr(holder, "function", None) is function


def _undecorated(module: str, name: str) -> object:
    return attrgetter(f"{name}.function")(import_module(module))


def _result(index: int) -> object:
    return _loading.results[index]


def _fill(data: bytes, results: list[Value], run_dir: str) -> object:
    return loads(data, [load_value(result, run_dir) for result in results])


class _Filled:
    def __init__(self, *arguments: object) -> None:
        self._arguments = arguments

    def __reduce__(self) -> tuple[object, ...]:
        return _fill, self._arguments
