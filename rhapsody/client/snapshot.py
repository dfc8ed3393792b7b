"""Snapshots of callables and arguments: taken at `submit`, and restored where the task runs."""

import os
import pickle
import sys
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module, invalidate_caches
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from rhapsody.client import pickling
from rhapsody.client.definitions import Fingerprint, fingerprint
from rhapsody.client.digest import Unhashable, atoms_as_bytes, digest, hash_bytes
from rhapsody.client.pickling import ATOMS
from rhapsody.journal import segments
from rhapsody.messages.tasks import Code, ModuleValue
from rhapsody.messages.values import INLINE_LIMIT, Blob


@dataclass(slots=True)
class Snapshot:
    code: Code
    fingerprint: Fingerprint
    derived: dict[Any, Any] = field(default_factory=dict)
    """For whatever callers work out from a snapshot, and want to lose with it."""


class Snapshots:
    """Takes them, in the script."""

    def __init__(self, run_dir: str, node: str) -> None:
        self._run_dir = run_dir
        self._node = node
        self._latest: WeakKeyDictionary[Callable[..., Any], Snapshot] = WeakKeyDictionary()
        self._stored: dict[bytes, Blob] = {}

    def of_callable(self, function: Callable[..., Any]) -> Snapshot:
        """A function or class is pickled again only if what it refers to has changed."""
        reusable = isinstance(function, FunctionType | type) or (
            isinstance(function, BuiltinFunctionType) and isinstance(function.__self__, ModuleType)
        )
        if reusable and (latest := self._latest.get(function)) and latest.fingerprint.is_current():
            return latest
        pickled = pickling.dumps(function, snapshot=True)
        found = fingerprint(function)
        values = [
            ModuleValue(module, name, hashed, self._blob(pickling.dumps(vars(sys.modules[module])[name])))
            for (module, name), hashed in found.module_values.items()
        ]
        identity = hash_bytes(b"".join([pickled, *found.module_values.values()]))
        import_path = [os.path.abspath(folder) for folder in sys.path]
        snapshot = Snapshot(Code(identity, self._blob(pickled), import_path, values, found.stateful), found)
        if reusable:
            self._latest[function] = snapshot
        return snapshot

    def of_arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Blob, bytes, list[Future[Any]]]:
        """The pickle, what it adds to the task's key, and the futures whose results it lacks."""
        futures: list[Future[Any]] = []
        if ATOMS.issuperset(map(type, args)) and (not kwargs or ATOMS.issuperset(map(type, kwargs.values()))):
            pickled, content = pickle.dumps((args, kwargs), 5), atoms_as_bytes((args, kwargs))
        else:
            pickled = pickling.dumps((args, kwargs), futures, snapshot=True)
            content = self._content((args, kwargs))
        return pickled if len(pickled) <= INLINE_LIMIT else self._blob(pickled), content, futures

    def _content(self, arguments: object) -> bytes:
        try:
            hashed, definitions = digest(arguments)
        except Unhashable:
            return os.urandom(16)
        for definition in definitions:
            if isinstance(definition, ModuleType):
                return os.urandom(16)  # nothing tells which of its variables the task will use
            hashed += self.of_callable(definition).fingerprint.key
        return hashed

    def _blob(self, pickled: bytes) -> Blob:
        """A large value is written once, however many tasks get it."""
        if len(pickled) <= INLINE_LIMIT:
            return pickled
        identity = hash_bytes(pickled)
        if identity not in self._stored:
            self._stored[identity] = segments.to_blob(self._run_dir, self._node, pickled)
        return self._stored[identity]


class Restorer:
    """Restores them, in a worker or replica."""

    _MOST_KEPT = 64

    def __init__(self, run_dir: str) -> None:
        self._run_dir = run_dir
        self._loaded: OrderedDict[bytes, Callable[..., Any]] = OrderedDict()
        self._module_values: dict[tuple[str, str], bytes] = {}
        self._import_path: list[str] = []

    def restore(self, code: Code) -> Callable[..., Any]:
        function = self._loaded.get(code.digest)
        if function is None:
            if code.import_path != self._import_path:
                self._import_path = code.import_path
                sys.path[:] = dict.fromkeys([*code.import_path, *sys.path])
                invalidate_caches()
            function = pickling.load_value(code.pickled, self._run_dir)
            if not code.stateful:
                self._loaded[code.digest] = function
                if len(self._loaded) > self._MOST_KEPT:
                    self._loaded.popitem(last=False)
        for value in code.module_values:
            if self._module_values.get((value.module, value.name)) != value.digest:
                self._set(value)
        return function

    def _set(self, value: ModuleValue) -> None:
        """A variable that the script left as the import made it stays the very object that the import made."""
        module = import_module(value.module)
        unchanged = False
        with suppress(Unhashable, AttributeError):
            unchanged = digest(getattr(module, value.name))[0] == value.digest
        if not unchanged:
            setattr(module, value.name, pickling.load_value(value.pickled, self._run_dir))
        self._module_values[value.module, value.name] = value.digest
