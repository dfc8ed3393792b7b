"""Which variables of the user's modules workers take from the script, and which from their own import."""

import ast
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from importlib.util import resolve_name
from pathlib import Path
from types import (
    FunctionType,
    ModuleType,
)
from typing import Any

from rhapsody.client.digest import (
    digest,
    is_importable,
    is_users,
)
from rhapsody.client.pickling import is_named


def digest_of_variable(value: object) -> bytes:
    """Empty if the name of a function or class that it holds does not tell what that does."""
    hashed, definitions = digest(value)
    return hashed if all(map(is_importable, definitions)) else b""


def is_scripts_to_set(module: str, name: str, value: Any) -> bool:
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
