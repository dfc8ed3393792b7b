"""Reads a small TOML file, so that an error in it can name its line."""

import re
import tomllib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, TypeVar

from rhapsody.errors import SpecError

Keys = tuple[str | int, ...]
T = TypeVar("T")
D = TypeVar("D")

_MAX_CHARACTERS = 100_000


@dataclass(frozen=True)
class Table:
    path: Path
    values: dict[str, Any]
    lines: dict[Keys, int]
    keys: Keys = ()

    def error(self, key: str | None, cause: str) -> SpecError:
        keys = self.keys if key is None else (*self.keys, key)
        line = next((self.lines[keys[:end]] for end in range(len(keys), 0, -1) if keys[:end] in self.lines), 1)
        name = ".".join(part for part in keys if isinstance(part, str))
        return SpecError(f"{self.path}:{line}: {name and f'{name}: '}{cause}")

    def allow(self, known: Collection[str]) -> None:
        for key in self.values:
            if key not in known:
                misplaced = " A key that is not of this table goes above the first one." if self.keys else ""
                raise self.error(key, f"unknown key. {did_you_mean(key, known, 'keys')}{misplaced}")

    def get(self, key: str, convert: Callable[[object], T], default: D) -> T | D:
        try:
            return convert(self.values[key]) if key in self.values else default
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def table(self, key: str) -> "Table":
        if not isinstance(values := self.values.get(key, {}), dict):
            raise self.error(key, f"give a table of keys and values, not {values!r:.80}")
        return Table(self.path, values, self.lines, (*self.keys, key))

    def tables(self, key: str) -> list["Table"]:
        rows = self.values.get(key, [])
        if not (isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
            raise self.error(key, f"give a list of tables, not {rows!r:.80}")
        return [Table(self.path, row, self.lines, (*self.keys, key, index)) for index, row in enumerate(rows)]


def read_table(path: Path) -> Table:
    try:
        with path.open(encoding="utf-8-sig") as file:
            source = file.read(_MAX_CHARACTERS + 1)
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SpecError(f"{path} is not UTF-8 text. Save it as UTF-8") from None
    if len(source) > _MAX_CHARACTERS:
        raise SpecError(f"{path} has more than {_MAX_CHARACTERS:,} characters, so it is not a site profile")
    try:
        return _read_toml(path, source)
    except RecursionError:
        raise SpecError(f"{path} is nested too deeply to be a site profile") from None


def _read_toml(path: Path, source: str) -> Table:
    try:
        values = tomllib.loads(source)
    except tomllib.TOMLDecodeError as error:
        cause, _, where = str(error).partition(" (at ")
        line = int(found[0]) if (found := re.search(r"\d+", where)) else source.rstrip().count("\n") + 1
        if re.search("overwrite|twice|[Dd]uplicate", cause):
            fix = "Give each key once"
        elif "\xa0" in source.split("\n")[line - 1]:
            fix = "This line has a no-break space, as text from a web page may. Type a plain one"
        else:
            fix = 'A profile is TOML: write `key = value`, with text in "straight quotes"'
        raise SpecError(f"{path}:{line}: {cause}. {fix}") from None
    return Table(path, values, _toml_lines(source))


def _toml_lines(source: str) -> dict[Keys, int]:
    """tomllib keeps no positions. What this misses is reported at the line of the key that holds it."""
    lines: dict[Keys, int] = {}
    table: Keys = ()
    key: Keys = ()

    def add_row(parent: Keys, number: int) -> Keys:
        row = (*parent, sum(keys[:-1] == parent for keys in lines))
        lines[row] = number
        return row

    for number, line in enumerate(source.split("\n"), 1):
        if match := re.match(r"\s*\[(\[?)\s*([\w-]+)\s*\]", line):
            lines.setdefault(table := (match[2],), number)
            table = add_row(table, number) if match[1] else table
        elif match := re.match(r"""\s*["']?([\w-]+)["']?\s*[=.]""", line):
            lines.setdefault(key := (*table, match[1]), number)
        if re.match(r"\s*(\w+\s*=\s*\[\s*)?\{", line):
            add_row(key, number)
    return lines


def did_you_mean(word: str, known: Collection[str], what: str) -> str:
    close = get_close_matches(word.lower(), known, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"The {what} are {', '.join(known)}."


def text(value: object) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError(f"give a text in quotes, not {value!r:.80}")
    if "\0" in str(value):
        raise ValueError("the operating system takes no NUL character here")
    return str(value).strip()


def flag(value: object) -> bool:
    if (word := str(value).lower()) not in ("true", "yes", "false", "no"):
        raise ValueError(f"give true or false, not {value!r:.80}")
    return word in ("true", "yes")


def whole(least: int) -> Callable[[object], int]:
    def convert(value: object) -> int:
        digits = str(value).strip()
        if not (digits.isdecimal() and len(digits) < 10 and int(digits) >= least):
            raise ValueError(f"give a whole number of {least} or more, not {value!r:.80}")
        return int(digits)

    return convert


def listed(convert: Callable[[object], T]) -> Callable[[object], tuple[T, ...]]:
    return lambda value: tuple(map(convert, value if isinstance(value, list) else [value]))
