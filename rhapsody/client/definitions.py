"""Follows a function into all that it uses from the user's files, to hash it and to notice when it changes."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from types import (
    FunctionType,
    ModuleType,
)
from weakref import ref

from rhapsody.client.bytecode import Names, names_in, read_source
from rhapsody.client.digest import (
    KEY_BYTES,
    Definition,
    Unhashable,
    digest,
    hash_bytes,
    is_importable,
    is_users,
    is_users_file,
)
from rhapsody.client.readings import is_frozen, module_of, read_definition

# With these, code reaches variables and other code that it does not name.
_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "getmembers", "eval", "exec"})
_ANY_GLOBAL = frozenset({"globals", "eval", "exec", "modules"})
_ANY_CODE = frozenset(
    {"__import__", "import_module", "spec_from_file_location", "run_path", "run_module", "__subclasses__"}
)


@dataclass(slots=True)
class Fingerprint:
    key: bytes = b""
    """Random when a part cannot be hashed: in doubt, a task is a new one."""
    certain: bool = True
    stateful: bool = False
    """Running a copy may change that copy."""
    module_values: dict[tuple[str, str], bytes] = field(default_factory=dict)
    """The variables that it reads from modules which workers import for themselves. See `digest_of_variable`."""
    modules: dict[str, None] = field(default_factory=dict)
    """The user's modules whose code it runs, in the order met."""
    conditions: list[Callable[[], bool]] = field(default_factory=list)

    def is_current(self) -> bool:
        for condition in self.conditions:  # noqa: SIM110 (this is hot)
            if not condition():
                return False
        return True


def fingerprint(value: object, imports: str = "") -> Fingerprint:
    """`is_current` covers the definitions that `value` reaches, not what `value` itself holds.

    `imports` names a module that it will import, and of which it may use anything.
    """
    return _Walk(value, imports).result


class _Walk:
    def __init__(self, value: object, imports: str) -> None:
        self.result = Fingerprint()
        self._order: dict[Definition, int] = {}
        self._todo: list[tuple[Definition, bool]] = []
        self._queued: set[tuple[Definition, bool]] = set()
        self._modules: dict[ModuleType, tuple[str, ...] | None] = {}
        self._sources: set[str] = set()
        self._attributes = {"__getattr__"}
        self._any_attribute = False
        try:
            hashed, definitions = digest(value)
        except Unhashable:
            hashed, definitions, self.result.certain = b"", [], False
        self._hashes = [hashed]
        self.result.stateful = not is_frozen(value)
        for definition in definitions:
            self._reach(definition, imported=False)
        if imports:
            self._import(imports, optional=False)
        self._whole = set(self._modules)
        self._follow()
        self.result.key = hash_bytes(b"".join(self._hashes)) if self.result.certain else os.urandom(KEY_BYTES)

    def _follow(self) -> None:
        while True:
            while self._todo:
                self._visit(*self._todo.pop())
            # A module can be handed from one function to another, so what any of them could name counts.
            for module, known in list(self._modules.items()):
                if self._any_attribute or module in self._whole:
                    names = {name for name in vars(module) if not name.startswith("__") or name == "__getattr__"}
                else:
                    names = self._attributes.intersection(vars(module))
                if known is None or len(names) > len(known):
                    self._modules[module] = tuple(sorted(names))
                    self._todo.append((module, False))
            if not self._todo:
                break
        self.result.conditions += (partial(_has_size, ref(module), len(vars(module))) for module in self._modules)

    def _reach(self, definition: Definition, imported: bool) -> None:
        self._hashes.append(self._order.setdefault(definition, len(self._order)).to_bytes(4))
        if isinstance(definition, ModuleType):
            self._modules.setdefault(definition, None)
        elif (definition, imported) not in self._queued:
            self._queued.add((definition, imported))
            self._todo.append((definition, imported))

    def _visit(self, definition: Definition, imported: bool) -> None:
        """What an imported definition holds, such as the function inside a decorator, is imported with it."""
        imported = imported or is_importable(definition)
        names: tuple[str, ...] = ()
        writes = False
        if isinstance(definition, FunctionType):
            used, variables = names_in(definition.__code__), definition.__globals__
            names, writes = used.globals, used.writes
            home = sys.modules.get(variables.get("__name__", ""))
            if home is None or is_users(home.__name__):
                self._use(used, variables.get("__package__"))
                if imported and home and home.__name__ != "__main__" and used.mentions(_ANY_GLOBAL):
                    self._whole.add(home)
                    self._reach(home, imported)
        elif isinstance(definition, ModuleType):
            names = self._modules[definition] or ()
        reading = read_definition(definition, names)
        self.result.conditions.append(reading.is_current)
        self.result.certain &= bool(reading.hashed)
        self._hashes.append(reading.hashed)
        if imported:
            self.result.module_values |= reading.variables
            self.result.modules[module_of(definition)] = None
        else:
            # All copies of a class in one process are one object, which the latest snapshot overwrites.
            self.result.stateful |= writes or isinstance(definition, type) or not reading.frozen
        for reference in reading.reached:
            if (reached := reference()) is None:
                self.result.certain = False
            else:
                self._reach(reached, imported)

    def _use(self, used: Names, package: str | None) -> None:
        self._attributes |= used.attributes
        self._any_attribute = self._any_attribute or used.mentions(_ANY_ATTRIBUTE)
        self.result.certain &= not used.mentions(_ANY_CODE)
        for module, members in used.imports:
            optional = used.mentions(frozenset({"ImportError", "ModuleNotFoundError"}))
            with suppress(ImportError):
                module = resolve_name(module, package)
                if self._import(module, optional):
                    for member in members:
                        self._import(f"{module}.{member}", optional=True)

    def _import(self, module: str, optional: bool) -> bool:
        """Whether it is the user's. One that the script has not imported is read, since importing may start MPI."""
        folders: list[str] | None = None
        for name in accumulate(module.split("."), "{}.{}".format):
            if loaded := sys.modules.get(name):
                if not is_users(name):
                    return False
                self._reach(loaded, imported=True)
                folders = list(vars(loaded).get("__path__", ()))
                continue
            spec = _find(name, folders)
            if spec is None:
                self.result.certain &= optional
                return False
            folders = list(spec.submodule_search_locations or ())
            if not is_users_file(name, spec.origin if spec.has_location else next(iter(folders), None)):
                return False
            if name not in self._sources:
                self._sources.add(name)
                self.result.conditions.append(partial(_is_not_imported, name))
                if spec.origin:
                    self._read_source(spec.origin, name if folders else name.rpartition(".")[0])
        return True

    def _read_source(self, path: str, package: str) -> None:
        try:
            hashed, used = read_source(path, os.stat(path).st_mtime_ns)
        except (OSError, SyntaxError, ValueError, Unhashable):
            self.result.certain = False
            return
        self._hashes.append(hashed)
        if used:
            self._attributes.update(used.globals)  # for `import *`
            self._use(used, package)


def _find(name: str, folders: list[str] | None) -> ModuleSpec | None:
    return find_spec(name) if folders is None else PathFinder.find_spec(name.rpartition(".")[2], folders)


def _is_not_imported(module: str) -> bool:
    return module not in sys.modules


def _has_size(module: ref[ModuleType], size: int) -> bool:
    return len(getattr(module(), "__dict__", ())) == size
