"""CSV tables, as spreadsheets save them."""

import csv
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass
from io import StringIO
from itertools import islice
from pathlib import Path

from rhapsody.workflow.mistakes import Mistake, read_text

MOST_BYTES = 256 << 20
_MOST_TITLE_LINES = 20
_DELIMITERS = "\t;,|"
"""Among equals the first wins, so that the decimal commas of a single column stay."""
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_LOCAL_NUMBER = re.compile(r"[-+]?\d+([.,'\s]\d{3})*(,\d+|(?<=[,'\s]\d{3})(\.\d+)?)([eE][-+]?\d+)?")
_TOTAL = re.compile(r"((grand )?totals?|sum|average|mean):?", re.IGNORECASE)

Record = tuple[int, list[str]]


@dataclass
class Table:
    names: tuple[str, ...]
    rows: list[tuple[str, ...]]
    lines: list[int]
    notes: list[str]


def read_table(file: Path, wanted: Collection[str], most_rows: int) -> Table:
    """`wanted` are the names that the task uses. They tell the header from a title, and so the delimiter too."""
    lines = StringIO(read_text(file, MOST_BYTES, "Save the table as CSV UTF-8")).readlines()
    delimiters = _DELIMITERS
    if lines and (stated := re.fullmatch(r'"?sep=([^"\n])"?[,;\t]*\n?', lines[0], re.IGNORECASE)):
        lines[0], delimiters = "\n", stated[1]
    delimiter, skipped = _find_header(lines, delimiters, wanted)
    records = islice(_records(lines, delimiter, file), skipped, None)
    header_line, header = next(records, (1, []))
    if not header:
        raise Mistake(1, "the table is empty. It needs a header with the names, and a row for each task", file)
    header = [name.strip() for name in header[: _width(header)]]
    columns = [index for index, name in enumerate(header) if name]
    table = Table(tuple(header[index] for index in columns), [], [], [])
    for name in table.names:
        if table.names.count(name) > 1:
            raise Mistake(header_line, f"two columns are named {name!r}. Rename one", file)
    if skipped:
        table.notes.append(f"{file}:{header_line}: this line is the header, and what is above it is skipped")
    for line, cells in records:
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise Mistake(line, _ragged(cells, header, header_line, delimiter), file)
        row = tuple([cells[index] for index in columns])
        if row == table.names:
            raise Mistake(line, "this row repeats the header. Remove it", file)
        table.rows.append(row)
        table.lines.append(line)
        if len(table.rows) > most_rows:
            raise Mistake(line, f"the table has more than {most_rows:,} rows, which is the most. Split it", file)
    if not table.rows:
        raise Mistake(header_line, "the table has a header but no rows. Add a row for each task", file)
    table.notes += [f"{file}:{line}: {doubt}" for line, doubt in _doubts(table, wanted)]
    return table


def _doubts(table: Table, wanted: Collection[str]) -> Iterator[tuple[int, str]]:
    """Cells are passed on as they are, so what a spreadsheet may have added is only pointed out."""
    if _TOTAL.fullmatch(label := next(filter(None, table.rows[-1]), "")):
        yield table.lines[-1], f"this row starts with {label!r}, and is run as a task. If it is a total, remove it"
    for index, name in enumerate(table.names):
        if name not in wanted:
            continue
        others = [(line, row[index]) for line, row in zip(table.lines, table.rows, strict=True)]
        others = [(line, cell) for line, cell in others if not _NUMBER.fullmatch(cell)]
        for line, cell in others:
            if not cell:
                yield line, f"{name} is empty, and is passed on as an empty text"
            elif _LOCAL_NUMBER.fullmatch(cell):
                yield line, f"{name} is {cell!r:.40}, and is passed on so. Most programs need a number such as 1234.5"
            elif 2 * len(others) < len(table.rows):
                yield line, f"{name} is {cell!r:.40}, but a number in most rows. Correct it, or remove the row"
            else:
                continue
            break


def _find_header(lines: list[str], delimiters: str, wanted: Collection[str]) -> tuple[str, int]:
    """The delimiter, and how many records come before the header."""
    candidates = []
    for delimiter in delimiters:
        top: list[list[str]] = []
        with suppress(Mistake):  # quotes are in the wrong places if the delimiter is
            for _, cells in islice(_records(lines, delimiter, None), _MOST_TITLE_LINES + 1):
                top.append(cells)
        for index, cells in enumerate(top):
            named = len({cell.strip() for cell in cells}.intersection(wanted))
            # Without a name to go by, the header is the first that has several cells and no number.
            is_like_one = sum(map(bool, cells)) > 1 and not any(re.fullmatch(r"[-+.,\d]+", cell) for cell in cells)
            fits = all(_width(row) <= _width(cells) <= len(row) for row in top[index + 1 :])
            candidates.append(((named, is_like_one and fits, is_like_one, -index, len(cells)), delimiter, index))
    return max(candidates, key=lambda candidate: candidate[0])[1:] if candidates else (delimiters[-1], 0)


def _records(lines: list[str], delimiter: str, file: Path | None) -> Iterator[Record]:
    """Those that hold something, without the spaces around cells that are not in quotes."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    start = 0
    try:
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped):
                if stripped != cells:
                    source = "".join(lines[start : reader.line_num])
                    stripped = [cell if _quoted(cell) in source else cell.strip() for cell in cells]
                yield start + 1, stripped
            start = reader.line_num
    except csv.Error as error:
        fix = 'A cell that starts with a quote must end with one, and a quote inside it is written ""'
        raise Mistake(start + 1, f"this row cannot be read: {error}. {fix}", file) from None


def _quoted(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'


def _width(cells: list[str]) -> int:
    return max(index for index, cell in enumerate(cells, 1) if cell)


def _ragged(cells: list[str], header: list[str], header_line: int, delimiter: str) -> str:
    if len(cells) < len(header):
        return (
            f"this row ends before the column {header[-1]!r} of the header on line {header_line}. "
            f"Give it {len(header)} cells with {delimiter!r} between them, or remove it"
        )
    return (
        f"this row has {_width(cells)} cells, but the header on line {header_line} has {len(header)}. "
        f"Name each column, and put a value that holds {delimiter!r} in double quotes"
    )
