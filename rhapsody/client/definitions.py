"""Follows a function into all that it uses from the user's files, to hash it and to notice when it changes."""

import dis
import os
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, is_dataclass
from functools import lru_cache
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any
from weakref import ref

from rhapsody.client.digest import (
    KEY_BYTES,
    Definition,
    Unhashable,
    digest,
    hash_bytes,
    is_importable,
    is_users,
)
from rhapsody.client.pickling import ATOMS

_UNSET = "<unset>"
# What the interpreter, `abc`, `copyreg` and `dataclasses` keep on a class. None of it adds to the rest.
_BOOKKEEPING = frozenset(
    {"_abc_impl", "__slotnames__", "__firstlineno__", "__dataclass_fields__", "__dataclass_params__"}
)

Check = Callable[[Any], bool]


@dataclass(frozen=True, slots=True)
class _Names:
    """What a piece of code, and the code nested in it, reads and writes."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    imports: tuple[str, ...]
    rebinds: bool


@dataclass(slots=True)
class _Witness:
    """Holds the parts of one definition as they were, without keeping alive any that could refer to it."""

    definition: ref[Definition]
    names: tuple[str, ...]
    checks: list[Check]


@dataclass(slots=True)
class Fingerprint:
    key: bytes = b""
    """Random when a part cannot be hashed: in doubt, a task is a new one."""
    stateful: bool = False
    """Running a copy may change that copy."""
    module_values: dict[tuple[str, str], bytes] = field(default_factory=dict)
    """The digests of the plain data that it reads from modules which workers import for themselves."""
    witnesses: list[_Witness] | None = field(default_factory=list)

    def is_current(self) -> bool:
        if self.witnesses is None:
            return False
        for witness in self.witnesses:
            definition = witness.definition()
            if definition is None:
                return False
            parts = _parts(definition, witness.names)
            if len(parts) != len(witness.checks):
                return False
            for check, part in zip(witness.checks, parts):  # noqa: B905 (the lengths are equal, and this is hot)
                if not check(part):
                    return False
        return True


def fingerprint(value: object) -> Fingerprint:
    """`is_current` covers the definitions that `value` reaches, not what `value` itself holds."""
    return _Walk(value).result


class _Walk:
    def __init__(self, value: object) -> None:
        self.result = Fingerprint(stateful=not _is_frozen(value))
        self._order: dict[tuple[Definition, frozenset[str]], int] = {}
        self._todo: list[tuple[Definition, frozenset[str]]] = []
        self._hashes: list[bytes] = []
        self._take(value, frozenset())
        for definition, attributes in self._todo:
            self._visit(definition, attributes)
        certain = self.result.witnesses is not None
        self.result.key = hash_bytes(b"".join(self._hashes)) if certain else os.urandom(KEY_BYTES)

    def _visit(self, definition: Definition, attributes: frozenset[str]) -> None:
        copied = not is_importable(definition)
        variables: dict[str, Any] = {}
        if isinstance(definition, FunctionType):
            used = _names(definition.__code__)
            names, attributes, variables = used.globals, used.attributes, definition.__globals__
            self.result.stateful |= copied and used.rebinds
            for module in filter(is_users, filter(sys.modules.__contains__, used.imports)):
                self._take(sys.modules[module], attributes)
        elif isinstance(definition, ModuleType):
            variables = vars(definition)
            names = tuple(sorted(attributes.intersection(variables)))
        else:
            names = ()
        parts = _parts(definition, names)
        taken = [self._take(part, attributes) for part in parts]
        if self.result.witnesses is not None:
            self.result.witnesses.append(_Witness(ref(definition), names, [check for _, check in taken]))
        if copied:
            # All copies of a class in one process are one object, which the latest snapshot overwrites.
            self.result.stateful |= isinstance(definition, type) or not all(map(_is_frozen, parts))
        if not copied and _takes_our_values(variables):
            for name, part, (hashed, _) in zip(names, parts, taken, strict=False):
                if part is not _UNSET and not name.startswith("__") and hashed and _is_plain(part):
                    self.result.module_values[variables["__name__"], name] = hashed

    def _take(self, part: object, attributes: frozenset[str]) -> tuple[bytes, Check]:
        try:
            hashed, definitions = digest(part)
        except Unhashable:
            self.result.witnesses = None
            return b"", bool
        self._hashes.append(hashed)
        for definition in definitions:
            # Of a module, only the variables count that the code could name.
            entry = (definition, attributes if isinstance(definition, ModuleType) else frozenset())
            if entry not in self._order:
                self._order[entry] = len(self._todo)
                self._todo.append(entry)
            self._hashes.append(self._order[entry].to_bytes(4))
        return hashed, _check_for(part, hashed, definitions)


def _check_for(part: object, hashed: bytes, definitions: list[Definition]) -> Check:
    if isinstance(part, FunctionType | type | ModuleType):
        original = ref(part)
        return lambda value: value is original()
    if _is_frozen(part) and not definitions:
        return lambda value: value is part
    originals = list(map(ref, definitions))

    def has_same_content(value: object) -> bool:
        try:
            return digest(value) == (hashed, [original() for original in originals])
        except Unhashable:
            return False

    return has_same_content


def _parts(definition: Definition, names: tuple[str, ...]) -> list[Any]:
    """The values of `names` first, then whatever else the definition is made of."""
    if isinstance(definition, FunctionType):
        parts = [definition.__globals__.get(name, _UNSET) for name in names] if names else []
        parts += (definition.__code__, definition.__defaults__, definition.__kwdefaults__ or None)
        parts.append(definition.__dict__ or None)
        if definition.__closure__:
            parts += map(_contents, definition.__closure__)
        return parts
    if isinstance(definition, ModuleType):
        return [vars(definition).get(name, _UNSET) for name in names]
    parts = [*definition.__bases__]
    for name, value in vars(definition).items():
        if name not in _BOOKKEEPING and not isinstance(value, GetSetDescriptorType | MemberDescriptorType):
            parts += (name, value)
    return parts


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> _Names:
    instructions = list(_instructions(code))

    def operands(*operations: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.argval for step in instructions if step.opname in operations))

    rebound = operands("STORE_GLOBAL", "DELETE_GLOBAL") or set(operands("STORE_DEREF")) & set(code.co_freevars)
    return _Names(
        globals=operands("LOAD_GLOBAL", "LOAD_NAME"),
        attributes=frozenset(operands("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")),
        imports=operands("IMPORT_NAME"),
        rebinds=bool(rebound),
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_frozen(value: Any) -> bool:
    if type(value) in (tuple, frozenset):
        return all(map(_is_frozen, value))
    return type(value) in ATOMS or isinstance(value, CodeType | FunctionType | type | ModuleType | PurePath)


def _is_plain(value: Any, depth: int = 0) -> bool:
    """Whether a copy is as good as the original, which is not so for a sentinel, a logger or a registry."""
    kind = type(value)
    if kind in ATOMS or isinstance(value, PurePath) or kind.__module__ == "numpy":
        return True
    if depth > 20:
        return False
    if kind is dict:
        value = value.values()
    elif (is_dataclass(kind) and hasattr(value, "__dict__")) or kind.__name__ in (
        "Namespace",
        "SimpleNamespace",
    ):
        value = vars(value).values()
    elif not isinstance(value, list | tuple | set | frozenset):
        return False
    return all(_is_plain(item, depth + 1) for item in value)


def _takes_our_values(variables: dict[str, Any]) -> bool:
    """A module that imports mpi4py keeps its own, since `rank = comm.Get_rank()` differs from rank to rank."""
    if not variables or not is_users(variables["__name__"]) or variables["__name__"] == "__main__":
        return False
    modules = (value for value in variables.values() if isinstance(value, ModuleType))
    return not any(module.__name__.startswith("mpi4py") for module in modules)
