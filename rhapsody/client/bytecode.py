"""Which names a piece of code uses."""

import dis
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from types import (
    CodeType,
)

from rhapsody.client.digest import (
    digest,
    file_hash,
)


@dataclass(frozen=True, slots=True)
class Names:
    """What a piece of code, and the code nested in it, reads and writes."""

    globals: tuple[str, ...]
    attributes: frozenset[str]
    imports: tuple[tuple[str, tuple[str, ...]], ...]
    """Each module, with its leading dots, and the names taken from it."""
    writes: bool

    def mentions(self, names: frozenset[str]) -> bool:
        return not (names.isdisjoint(self.globals) and names.isdisjoint(self.attributes))


@lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    steps = [step for step in _instructions(code) if step.opname != "EXTENDED_ARG"]

    def operands(*operations: str) -> tuple[str, ...]:
        return tuple(dict.fromkeys(step.argval for step in steps if step.opname in operations))

    read = operands("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
    return Names(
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


@lru_cache(maxsize=1024)
def read_source(path: str, modified: int) -> tuple[bytes, Names | None]:
    if not path.endswith(".py"):
        return file_hash(path), None
    code = compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
    return digest(code)[0], names_in(code)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)
