"""JSON or Python data as a document, so that it is checked as a file is. A path stands in for each line."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from rhapsody.errors import SpecError
from rhapsody.workflow.document import Fields, Items, Node, Text
from rhapsody.workflow.mistakes import Mistake

_CONSTANTS = {None: "null", True: "true", False: "false"}


class Callee(Text):
    """A function itself, where a file would have `module:name`."""

    function: Any


class BadField(SpecError):
    def __init__(self, field: str, cause: str) -> None:
        super().__init__(field, cause)
        self.field, self.cause = field, cause

    def __str__(self) -> str:
        return f"{self.field}: {self.cause}" if self.field else self.cause


def joined(path: str, rest: str) -> str:
    return f"{path}.{rest}" if path and rest and not rest.startswith("[") else path + rest


@contextmanager
def as_document(data: object, path: str = "") -> Iterator[Node]:
    """A `Mistake` in the block becomes a `BadField`."""
    paths = [path]
    try:
        yield _node(data, path, paths)
    except Mistake as mistake:
        raise BadField(paths[mistake.line] if mistake.line < len(paths) else path, mistake.cause) from None


def as_text(value: str | float | bool | None, line: int = 0) -> Text:
    """Quoted if it is a text, so that it stays one."""
    if isinstance(value, str):
        return Text.at(line, value, '"')
    return Text.at(line, _CONSTANTS[value] if value is None or isinstance(value, bool) else str(value))


def _node(data: Any, path: str, paths: list[str]) -> Node:
    node: Node
    line = len(paths)
    paths.append(path)
    if isinstance(data, Mapping):
        values = ((str(key), _node(value, joined(path, str(key)), paths)) for key, value in data.items())
        node = Fields((Text.at(value.line, key), value) for key, value in values)
    elif isinstance(data, list | tuple):
        node = Items(_node(item, f"{path}[{index}]", paths) for index, item in enumerate(data))
    elif isinstance(data, str | os.PathLike):
        if "\0" in (text := os.fspath(data)):
            raise Mistake(line, "no command line or file name can hold a NUL character. Delete it")
        node = as_text(text)
    elif data is None or isinstance(data, int | float):
        node = as_text(data)
    elif callable(data):
        node = Callee(getattr(data, "__name__", "the function"))
        node.function = data
    else:
        raise Mistake(line, f"{data!r:.80} will not do here. Give text, a number, a list or a dict")
    node.line = line
    return node
