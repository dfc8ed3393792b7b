"""Follows a function into all that it uses from the user's files, to hash it and to notice when it changes."""

import ast
import dis
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum
from functools import lru_cache, partial
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from operator import call, is_
from pathlib import Path, PurePath
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
)
from typing import Any
from weakref import WeakKeyDictionary, ref

from rhapsody.client.digest import (
    KEY_BYTES,
    Definition,
    Unhashable,
    compiled_content,
    digest,
    file_hash,
    hash_bytes,
    is_importable,
    is_users,
    is_users_file,
)
from rhapsody.client.pickling import ATOMS, CACHED, is_named

_UNSET = "<unset>"
# What the interpreter, `abc`, `copyreg`, `dataclasses` and pydantic work out from the rest of a class.
_BOOKKEEPING = frozenset(
    {
        *("_abc_impl", "__slotnames__", "__firstlineno__", "__dataclass_fields__", "__dataclass_params__"),
        *("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__", "__signature__"),
        *("__pydantic_parent_namespace__", "__pydantic_setattr_handlers__"),
    }
)
_SLOTS = (GetSetDescriptorType, MemberDescriptorType)
# With these, code reaches variables and other code that it does not name.
_ANY_ATTRIBUTE = frozenset({"getattr", "vars", "__dict__", "attrgetter", "methodcaller", "getmembers", "eval", "exec"})
_ANY_GLOBAL = frozenset({"globals", "eval", "exec", "modules"})
_ANY_CODE = frozenset(
    {"__import__", "import_module", "spec_from_file_location", "run_path", "run_module", "__subclasses__"}
)

Check = Callable[[Any], bool]


@dataclass(frozen=True, slots=True)
class _Names:
    """What a piece of code, and the code nested in it, reads and writes."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    imports: tuple[tuple[str, tuple[str, ...]], ...]
    """Each module, with its leading dots, and the names taken from it."""
    writes: bool

    def mentions(self, names: frozenset[str]) -> bool:
        return not (names.isdisjoint(self.globals) and names.isdisjoint(self.attributes))


@dataclass(slots=True)
class _Reading:
    """The parts of one definition as they were, without keeping alive any that could refer to it."""

    definition: ref[Definition]
    names: tuple[str, ...]
    checks: list[Check] = field(default_factory=list)
    hashed: bytes = b""
    """Empty when a part cannot be hashed."""
    reached: list[ref[Definition]] = field(default_factory=list)
    frozen: bool = True
    variables: dict[tuple[str, str], bytes] = field(default_factory=dict)

    def is_current(self) -> bool:
        definition = self.definition()
        if definition is None:
            return False
        parts = _parts(definition, self.names)
        return len(parts) == len(self.checks) and all(map(call, self.checks, parts))


_readings: WeakKeyDictionary[Definition, _Reading] = WeakKeyDictionary()


@dataclass(slots=True)
class Fingerprint:
    key: bytes = b""
    """Random when a part cannot be hashed: in doubt, a task is a new one."""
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


def digest_of_variable(value: object) -> bytes:
    """Empty if the name of a function or class that it holds does not tell what that does."""
    hashed, definitions = digest(value)
    return hashed if all(map(is_importable, definitions)) else b""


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
        self._certain = True
        try:
            hashed, definitions = digest(value)
        except Unhashable:
            hashed, definitions, self._certain = b"", [], False
        self._hashes = [hashed]
        self.result.stateful = not _is_frozen(value)
        for definition in definitions:
            self._reach(definition, imported=False)
        if imports:
            self._import(imports, optional=False)
        self._whole = set(self._modules)
        self._follow()
        self.result.key = hash_bytes(b"".join(self._hashes)) if self._certain else os.urandom(KEY_BYTES)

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
            used, variables = _names(definition.__code__), definition.__globals__
            names, writes = used.globals, used.writes
            home = sys.modules.get(variables.get("__name__", ""))
            if home is None or is_users(home.__name__):
                self._use(used, variables.get("__package__"))
                if imported and home and home.__name__ != "__main__" and used.mentions(_ANY_GLOBAL):
                    self._whole.add(home)
                    self._reach(home, imported)
        elif isinstance(definition, ModuleType):
            names = self._modules[definition] or ()
        reading = _readings.get(definition)
        if not (reading and reading.names == names and reading.is_current()):
            reading = _readings[definition] = _read(definition, names)
        self.result.conditions.append(reading.is_current)
        self._certain &= bool(reading.hashed)
        self._hashes.append(reading.hashed)
        if imported:
            self.result.module_values |= reading.variables
            self.result.modules[_module_of(definition)] = None
        else:
            # All copies of a class in one process are one object, which the latest snapshot overwrites.
            self.result.stateful |= writes or isinstance(definition, type) or not reading.frozen
        for reference in reading.reached:
            if (reached := reference()) is None:
                self._certain = False
            else:
                self._reach(reached, imported)

    def _use(self, used: _Names, package: str | None) -> None:
        self._attributes |= used.attributes
        self._any_attribute = self._any_attribute or used.mentions(_ANY_ATTRIBUTE)
        self._certain &= not used.mentions(_ANY_CODE)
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
                self._certain &= optional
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
            hashed, used = _source(path, os.stat(path).st_mtime_ns)
        except (OSError, SyntaxError, ValueError, Unhashable):
            self._certain = False
            return
        self._hashes.append(hashed)
        if used:
            self._attributes.update(used.globals)  # for `import *`
            self._use(used, package)


def _find(name: str, folders: list[str] | None) -> ModuleSpec | None:
    return find_spec(name) if folders is None else PathFinder.find_spec(name.rpartition(".")[2], folders)


@lru_cache(maxsize=1024)
def _source(path: str, modified: int) -> tuple[bytes, _Names | None]:
    if not path.endswith(".py"):
        return file_hash(path), None
    code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    return digest(code)[0], _names(code)


def _is_not_imported(module: str) -> bool:
    return module not in sys.modules


def _has_size(module: ref[ModuleType], size: int) -> bool:
    return len(getattr(module(), "__dict__", ())) == size


def _module_of(definition: Definition) -> str:
    return definition.__name__ if isinstance(definition, ModuleType) else definition.__module__


def _read(definition: Definition, names: tuple[str, ...]) -> _Reading:
    reading = _Reading(ref(definition), names)
    parts = _parts(definition, names)
    hashes = [repr(names).encode(), compiled_content(_module_of(definition)) or b""]
    for part in parts:
        try:
            hashed, definitions = (_code_hash(id(part), part), []) if type(part) is CodeType else digest(part)
        except Unhashable:
            hashed, definitions = b"", []
        frozen = _is_frozen(part)
        hashes.append(hashed or b"?")
        reading.frozen &= frozen
        reading.reached += map(ref, definitions)
        reading.checks.append(_check_for(part, hashed, definitions, frozen))
    reading.hashed = b"" if b"?" in hashes else hash_bytes(b"".join(hashes))
    for module, name, value in _variables(definition, names):
        if _is_scripts_to_set(module, name, value):
            with suppress(Unhashable):
                reading.variables[module, name] = digest_of_variable(value)
    return reading


@lru_cache(maxsize=4096)
def _code_hash(identity: int, code: CodeType) -> bytes:
    """By identity, since code objects that compare equal can still differ."""
    return digest(code)[0]


def _check_for(part: Any, hashed: bytes, definitions: list[Definition], frozen: bool) -> Check:
    if not hashed:
        return lambda value: False
    if isinstance(part, Definition):
        original = ref(part)
        return lambda value: value is original()
    if not definitions and (check := _identity_check(part, frozen, 2)):
        return check
    originals = list(map(ref, definitions))

    def has_same_content(value: object) -> bool:
        try:
            return digest(value) == (hashed, [original() for original in originals])
        except Unhashable:
            return False

    return has_same_content


def _identity_check(part: Any, frozen: bool, depth: int) -> Check | None:
    """For constants, and small collections of them: much faster than hashing."""
    if frozen:
        return partial(is_, part)
    kind = type(part)
    if kind not in (list, dict, set) or not depth or len(part) > 64:
        return None
    found = [_identity_check(item, _is_frozen(item), depth - 1) for item in _items(part)]
    checks = [check for check in found if check]
    if len(checks) < len(found):
        return None
    size = len(part)
    return lambda value: type(value) is kind and len(value) == size and all(map(call, checks, _items(value)))


def _items(collection: Any) -> Any:
    return (*collection, *collection.values()) if type(collection) is dict else collection


def _parts(definition: Definition, names: tuple[str, ...]) -> list[Any]:
    if isinstance(definition, FunctionType):
        parts = [definition.__globals__.get(name, _UNSET) for name in names] if names else []
        parts += (definition.__code__, definition.__defaults__, definition.__kwdefaults__ or None)
        parts.append(definition.__dict__ or None)
        if definition.__closure__:
            parts += map(_contents, definition.__closure__)
        return parts
    if isinstance(definition, ModuleType):
        return [vars(definition).get(name, _UNSET) for name in names]
    parts = [type(definition), *definition.__bases__]
    made_up = None
    if fields := vars(definition).get("__dataclass_fields__"):
        made_up = "__doc__"  # from the defaults, addresses included
        parts += [entry.metadata for entry in fields.values() if entry.metadata]
    for name, value in vars(definition).items():
        if name not in _BOOKKEEPING and name != made_up and type(value) not in _SLOTS:
            parts += (name, value)
    return parts


def _contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


@lru_cache(maxsize=4096)
def _names(code: CodeType) -> _Names:
    steps = [step for step in _instructions(code) if step.opname != "EXTENDED_ARG"]

    def operands(*operations: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.argval for step in steps if step.opname in operations))

    read = operands("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    return _Names(
        globals=read,
        attributes=frozenset(operands("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")),
        imports=tuple(
            ("." * level.argval + step.argval, members.argval or ())
            for level, members, step in zip(steps, steps[1:], steps[2:], strict=False)
            if step.opname == "IMPORT_NAME"
        ),
        writes=bool(
            operands("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR")
            or set(operands("STORE_DEREF", "DELETE_DEREF")) & set(code.co_freevars)
            or {"globals", "setattr", "exec"}.intersection(read)
        ),
    )


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _is_frozen(value: Any) -> bool:
    """A cache counts as frozen, so that it lasts from task to task."""
    todo = [value]
    for count, item in enumerate(todo):
        kind = type(item)
        if kind in (tuple, frozenset):
            if count > 10_000 or len(todo) > 1_000_000:
                return False
            todo += item
        elif kind is BuiltinFunctionType:
            if not isinstance(item.__self__, ModuleType):
                return False
        elif not (
            kind in ATOMS or issubclass(kind, (Definition, CodeType, PurePath, CACHED)) or kind.__name__ == "ufunc"
        ):
            return False
    return True


def _variables(definition: Definition, names: tuple[str, ...]) -> Iterator[tuple[str, str, Any]]:
    """The module, dotted name and value of each part that the script could have changed since the import."""
    if isinstance(definition, type):
        if is_named(definition) and not issubclass(definition, Enum):
            for name, value in vars(definition).items():
                is_method = hasattr(type(value), "__get__") and getattr(value, "__module__", "") != "__main__"
                if not name.startswith(("__", "_abc_")) and not is_method:
                    yield definition.__module__, f"{definition.__qualname__}.{name}", value
        return
    variables = vars(definition) if isinstance(definition, ModuleType) else definition.__globals__
    if getattr(sys.modules.get(variables.get("__name__", "")), "__dict__", None) is variables:
        for name in names:
            if name in variables and not name.startswith("__"):
                yield variables["__name__"], name, variables[name]
    if isinstance(definition, FunctionType) and is_named(definition):
        for name in ("__defaults__", "__kwdefaults__"):
            if (defaults := getattr(definition, name)) and not all(map(_is_frozen, _items(defaults))):
                yield definition.__module__, f"{definition.__qualname__}.{name}", defaults


def _is_scripts_to_set(module: str, name: str, value: Any) -> bool:
    if module == "__main__" or not is_users(module) or isinstance(value, ModuleType):
        return False
    if callable(value):
        function = value.function if type(value).__module__ == "rhapsody.specs.task" else value
        as_defined = is_importable(function) if isinstance(function, FunctionType) else is_named(function)
        if as_defined and function.__name__ == name:
            return False
    if type(value).__module__.startswith(("random", "numpy.random")):
        return False  # or all workers would draw the same numbers
    if "mpi4py" not in sys.modules:
        return True
    # `rank = comm.Get_rank()` differs from rank to rank, as does all that follows from it.
    if not _knows_its_rank(sys.modules[module], set()):
        return True
    with suppress(OSError, SyntaxError, TypeError):
        return name in _literals(vars(sys.modules[module]).get("__file__"))
    return False


def _knows_its_rank(module: ModuleType, seen: set[str]) -> bool:
    """Whether it imports mpi4py while it is imported, itself or through another of the user's modules."""
    seen.add(module.__name__)
    with suppress(OSError, SyntaxError, TypeError):
        for relative in _imports_at_top(vars(module).get("__file__")):
            with suppress(ImportError):
                name = resolve_name(relative, module.__package__)
                if name.partition(".")[0] == "mpi4py":
                    return True
                if name not in seen and is_users(name) and _knows_its_rank(sys.modules[name], seen):
                    return True
    return False


def _run_by_import(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef):
            yield child
            yield from _run_by_import(child)


@lru_cache(maxsize=1024)
def _imports_at_top(path: str) -> list[str]:
    found: list[str] = []
    for node in _run_by_import(ast.parse(Path(path).read_bytes())):
        if isinstance(node, ast.Import):
            found += (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = "." * node.level + (node.module or "")
            found += (base, *(f"{base}{'.' if node.module else ''}{alias.name}" for alias in node.names))
    return found


@lru_cache(maxsize=1024)
def _literals(path: str) -> set[str]:
    """The variables that a file sets once, to a literal, and that are thus the same on every rank."""
    tree = ast.parse(Path(path).read_bytes())
    writes = Counter(name for node in ast.walk(tree) if isinstance(node, ast.Global) for name in node.names)
    for node in _run_by_import(tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            writes[node.id] += 1
        elif isinstance(node, ast.Attribute | ast.Subscript) and isinstance(node.value, ast.Name):
            writes[node.value.id] += isinstance(node, ast.Attribute) or isinstance(node.ctx, ast.Store)
    found: set[str] = set()
    for node in tree.body:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            with suppress(ValueError):
                ast.literal_eval(node.value)
                targets = node.targets if isinstance(node, ast.Assign) else [node.target]
                found.update(target.id for target in targets if isinstance(target, ast.Name))
    return {name for name in found if writes[name] == 1}
