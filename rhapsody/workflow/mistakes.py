"""Errors that name the file, the line, the cause and the likely fix."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from pathlib import Path

from rhapsody.errors import SpecError
from rhapsody.specs.units import format_size

_MOST_LISTED = 40


class Mistake(SpecError):
    """Raised where the line is known. The callers add the file and the entry."""

    def __init__(self, line: int, cause: str, file: Path | None = None) -> None:
        super().__init__(line, cause)
        self.line, self.cause, self.file = line, cause, file
        self.entry = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, [f"{self.file}:{self.line}", self.entry, self.cause]))


@contextmanager
def within(entry: str = "", file: Path | None = None) -> Iterator[None]:
    try:
        yield
    except Mistake as mistake:
        mistake.entry = mistake.entry or entry
        mistake.file = mistake.file or file
        raise


def closest(word: str, known: Iterable[str]) -> str | None:
    folded = {name.casefold(): name for name in known}
    close = get_close_matches(word.casefold()[:100], folded, n=1)
    return folded[close[0]] if close else None


def suggest(word: str, known: Iterable[str], what: str) -> str:
    names = list(known)
    if close := closest(word, names):
        return f"Did you mean {close!r}?"
    if not names:
        return f"There are no {what}."
    return f"The {what} are {', '.join(names[:_MOST_LISTED])}{', ...' if len(names) > _MOST_LISTED else '.'}"


def read_text(file: Path, most_bytes: int, fix: str) -> str:
    """`fix` says what to do about a file that is not text."""
    if file.stat().st_size > most_bytes:
        raise Mistake(1, f"the file is larger than {format_size(most_bytes)}, which is the most", file)
    try:
        text = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Mistake(line, f"this is not UTF-8 text. {fix}", file) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise Mistake(line, f"this is not UTF-8 text: it holds a NUL character. {fix}", file)
    return text
