"""`for_each`: the parameters of a task, and a row of values for each time that it runs."""

import os
import re
import shlex
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from itertools import product
from math import prod
from pathlib import Path

from rhapsody.workflow.document import Fields, Items, Node, describe, mapping, text_of
from rhapsody.workflow.mistakes import Mistake, closest
from rhapsody.workflow.tables import read_table

MOST_TASKS = 1_000_000
RANGE_FIELDS = ("from", "to", "step")

Row = tuple[str, ...]

_NUMBER = re.compile(r"[-+]?([0-9]{1,40}(\.[0-9]{0,40})?|\.[0-9]{1,40})([eE][-+]?[0-9]{1,2})?")
_FORMS = "a list such as [1, 2, 3], or a range such as {from: 1, to: 3}"


@dataclass
class Sweep:
    """A task without `for_each` has one empty row."""

    names: tuple[str, ...] = ()
    size: int = 1
    rows: Callable[[], Iterable[Row]] = lambda: [()]
    table: Path | None = None
    lines: Sequence[int] = ()
    notes: list[str] = field(default_factory=list)

    def label(self, row: Row) -> str:
        return " ".join(f"{name}={_brief(value)}" for name, value in zip(self.names, row, strict=True))

    def origin(self, index: int) -> str:
        return f" ({self.table}:{self.lines[index]})" if self.table else ""


def read_sweep(node: Node, folder: Path, wanted: Collection[str]) -> Sweep:
    if not node:
        raise Mistake(node.line, "for_each is empty, so the task would never run. Give it values, or remove it")
    if isinstance(node, Fields):
        return _product(node)
    if isinstance(node, Items):
        return _listed(node)
    file = folder / os.path.expanduser(node)
    try:
        if not file.is_file():
            raise Mistake(node.line, _no_table(file))
        table = read_table(file, wanted, MOST_TASKS)
    except OSError as error:
        raise Mistake(node.line, f"for_each: cannot read the table {file}: {error.strerror}") from None
    return Sweep(table.names, len(table.rows), lambda: table.rows, file, table.lines, table.notes)


def _no_table(file: Path) -> str:
    close = closest(file.name, (other.name for other in sorted(file.parent.glob("*.[ct]sv"))))
    hint = f"Did you mean {close!r}?" if close else "Give a CSV file's path from this file's folder, or {name: [...]}"
    return f"for_each: the table {file} {'is not a file' if file.exists() else 'does not exist'}. {hint}"


def _product(node: Fields) -> Sweep:
    axes = [_axis(name, values) for name, values in node.items()]
    size = prod(size for size, _ in axes)
    if size > MOST_TASKS:
        amount = f"{size:,}" if size < 10**18 else "over 10^18"
        cause = f"for_each makes {amount} tasks, and the most is {MOST_TASKS:,}"
        raise Mistake(node.line, f"{cause}. Use fewer values, or let each task do more")
    return Sweep(tuple(map(str, node)), size, lambda: product(*(values() for _, values in axes)))


def _axis(name: str, node: Node) -> tuple[int, Callable[[], Iterable[str]]]:
    if isinstance(node, Fields):
        return _range(name, node)
    if not isinstance(node, Items):
        raise Mistake(node.line, f"for_each: {name} should be {_FORMS}, but it is {describe(node)}")
    if not node:
        raise Mistake(node.line, f"for_each: {name} has no values, so the task would never run. Give it {_FORMS}")
    values = [text_of(value, f"each value of {name}") for value in node]
    return len(values), lambda: values


def _range(name: str, node: Fields) -> tuple[int, Callable[[], Iterable[str]]]:
    """Both ends count. In whole units of the last decimal place, so that nothing is rounded."""
    node.only(RANGE_FIELDS, "range field")
    typed = {"step": "1"} | {key: text_of(value, key) for key, value in node.items()}
    for key in RANGE_FIELDS:
        if not _NUMBER.fullmatch(typed.get(key, "")):
            cause = f"the range of {name} needs a number as {key!r}, as in {{from: 1, to: 2, step: 0.25}}"
            raise Mistake(node.line_of(key), f"for_each: {cause}")
    # Not those of `to`: a longer range must spell the old values as before.
    places = max(0, *(-int(Decimal(typed[key]).as_tuple().exponent) for key in ("from", "step")))
    first, last, step = (Fraction(Decimal(typed[key])) * 10**places for key in RANGE_FIELDS)
    if not step or (last - first) / step < 0:
        cause = f"the range of {name} never gets from {typed['from']} to {typed['to']} in steps of {typed['step']}"
        raise Mistake(node.line, f"for_each: {cause}. Give a step {'below' if last < first else 'above'} 0")
    size = (last - first) // step + 1
    padded = re.match(r"[-+]?(0\d+)", typed["from"])
    digits = (len(padded[1]) if padded else 1) + places

    def values() -> Iterator[str]:
        for units in range(int(first), int(first + size * step), int(step)):
            text = f"{'-' * (units < 0)}{abs(units):0{digits}}"
            yield f"{text[:-places]}.{text[-places:]}" if places else text

    return size, values


def _listed(node: Items) -> Sweep:
    if not isinstance(node[0], Fields):
        raise Mistake(node.line, "for_each: these values need a name, as in `for_each: {T: [1.0, 1.5]}`")
    names, rows = tuple(map(str, node[0])), []
    for item in node:
        row = mapping(item, "{T: 1.0, steps: 100}")
        if set(row) != set(names) or not row:
            cause = f"this row has {', '.join(row) or 'nothing'}, but the first has {', '.join(names) or 'nothing'}"
            raise Mistake(row.line, f"for_each: {cause}. Give all rows the same names")
        rows.append(tuple(text_of(row[name], f"in a list of rows, {name}") for name in names))
    return Sweep(names, len(rows), lambda: rows)


def _brief(value: str) -> str:
    if len(value) > 60:
        return repr(f"{value[:57]}...")
    return shlex.quote(value) if value.isprintable() else repr(value)
