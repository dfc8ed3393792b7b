"""Content hashes that are the same in every process. Pickles are not: they show object identity and set order."""

import marshal
import os
import pickle
import site
import sys
import sysconfig
from concurrent.futures import Future
from functools import cache
from hashlib import blake2b
from operator import attrgetter
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from rhapsody.client.pickling import ATOMS, is_decorated

KEY_BYTES = 16
_MOST_REPEATS = 100_000
_CODE_FIELDS = attrgetter(
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_exceptiontable"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_flags"),
)

Definition = FunctionType | type | ModuleType
"""What has code or variables of its own, and is hashed by `client.definitions`."""


class Keyed:
    """Stands for something outside this process, which `key` identifies."""

    key: bytes


class Unhashable(Exception):
    """Nobody can tell whether this value is the same as another."""


def hash_bytes(data: bytes) -> bytes:
    return blake2b(data, digest_size=KEY_BYTES).digest()


def atoms_as_bytes(values: object) -> bytes:
    """For atoms and tuples of them. Version 2 is the last that ignores object identity."""
    return marshal.dumps(values, 2)  # type: ignore[arg-type]


def digest(value: object) -> tuple[bytes, list[Definition]]:
    """The hash of a value, in which each of the user's definitions that it holds counts by its position only."""
    for shared in (False, True):
        hasher = _Hasher(shared)
        try:
            hasher.dump(value)
        except (RecursionError, ValueError):
            # It has cycles, or repeats itself too often to be written out. Hashing it with its sharing can
            # tell equal values apart, which costs a needless run but never a stale result.
            continue
        except Exception as error:
            raise Unhashable from error
        return hasher.hash.digest(), list(hasher.definitions)
    raise Unhashable


def is_importable(definition: Any) -> bool:
    """Whether workers import it by name, as opposed to getting a copy."""
    if isinstance(definition, ModuleType):
        return definition.__name__ != "__main__" and sys.modules.get(definition.__name__) is definition
    try:
        found = attrgetter(definition.__qualname__)(sys.modules[definition.__module__])
    except (AttributeError, KeyError):
        return bool(definition.__module__ == "builtins")
    decorated = isinstance(definition, FunctionType) and is_decorated(definition)
    return definition.__module__ != "__main__" and (found is definition or decorated)


def is_users(module: str) -> bool:
    return module == "__main__" or _is_users_file(module, getattr(sys.modules.get(module), "__file__", None))


@cache
def _is_users_file(module: str, path: str | None) -> bool:
    if path is None or module.partition(".")[0] == "rhapsody":
        return False
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return "site-packages" not in path and not path.startswith(tuple(folder + os.sep for folder in installed))


class _Hasher(pickle.Pickler):
    def __init__(self, shared: bool) -> None:
        self.hash = blake2b(digest_size=KEY_BYTES)
        self.definitions: dict[Definition, int] = {}
        self._seen: dict[int, object] = {}
        self._repeats = 0
        super().__init__(SimpleNamespace(write=self.hash.update), 5)
        self.fast = not shared

    def persistent_id(self, obj: Any) -> object:
        kind = type(obj)
        if kind in ATOMS:
            return None
        if kind in (set, frozenset):
            return kind.__name__, sorted(map(self._member, obj))
        if isinstance(obj, FunctionType | type | ModuleType):
            return self._definition(obj)
        if isinstance(obj, Keyed):
            return "keyed", obj.key
        if isinstance(obj, Future):
            raise Unhashable
        if kind is CodeType:
            return "code", _CODE_FIELDS(obj)
        if kind in (staticmethod, classmethod):
            return kind.__name__, obj.__func__
        if kind is MethodType:
            return "method", obj.__func__, obj.__self__
        if kind is property:
            return "property", obj.fget, obj.fset, obj.fdel
        if kind is MappingProxyType:
            return "mapping", dict(obj)
        if callable(obj) and "__wrapped__" in getattr(obj, "__dict__", ()) and hasattr(obj, "cache_info"):
            return "cached", obj.__wrapped__
        if self.fast and kind in (list, tuple, dict) and obj:
            self._repeats += id(obj) in self._seen
            self._seen[id(obj)] = obj
            if self._repeats > _MOST_REPEATS:
                raise ValueError
        return None

    def _member(self, member: object) -> bytes:
        if type(member) in ATOMS:
            return atoms_as_bytes(member)
        hashed, definitions = digest(member)
        for definition in definitions:
            hashed += self.definitions.setdefault(definition, len(self.definitions)).to_bytes(4)
        return hashed

    def _definition(self, definition: Definition) -> object:
        if isinstance(definition, ModuleType):
            module, name = definition.__name__, ""
        else:
            module, name = definition.__module__, definition.__qualname__
        if is_importable(definition) and not is_users(module):
            return "installed", module, name
        return "own", module, name, self.definitions.setdefault(definition, len(self.definitions))
