"""`{name}` in a text."""

import re
import shlex
from collections.abc import Collection, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Self

from rhapsody.workflow.document import Node, Text, texts
from rhapsody.workflow.mistakes import Mistake, closest

GAP = "\0"
"""Marks the place of a value. No text of a file can hold it."""

Values = Mapping[str, Any]
"""By placeholder: a text, a future, or a list of either."""

_BRACES = re.compile(r"(?<!\$)(\{)?(?<!\$\{)\{([^{}\n]+)\}(?(1)\})")
_WORD = re.compile(r"[^\W\d][\w-]*(\.[\w-]+)*")
_FORMATTED = re.compile(r" *(.+?)(:[<>^+0]?\d*(\.\d+)?[defgs]?)? *")
_AWK_STATEMENTS = frozenset({"print", "next", "nextfile", "exit", "getline"})


@dataclass
class Scope:
    """The placeholders that a task declares."""

    parameters: Collection[str] = ()
    links: dict[str, bool] = field(default_factory=dict)
    """Such as `md.workdir`, and whether each stands for several values."""
    used: set[str] = field(default_factory=set)

    def __contains__(self, name: str) -> bool:
        return name in self.parameters or name in self.links

    def is_many(self, name: str) -> bool:
        return self.links.get(name, False)

    def is_result(self, name: str) -> bool:
        return name in self.links and name.endswith(".result")


@dataclass(frozen=True)
class Pattern:
    """A text with a `GAP` for each of `names`."""

    text: str
    names: tuple[str, ...]
    line: int

    @classmethod
    def parse(cls, node: Text, scope: Scope, reserved: Collection[str] = ()) -> Self:
        """`reserved` are filled in later, by others."""
        names = []

        def replace(match: re.Match[str]) -> str:
            name = match[2]
            formatted = _FORMATTED.fullmatch(name)
            meant = formatted[1] if formatted and formatted[1] in scope else None
            if not (name in scope or meant or (_WORD.fullmatch(name) and name not in _AWK_STATEMENTS)):
                return match[0]
            if match[1]:
                return f"{{{name}}}"
            line = node.line_of(match.start())
            if name in reserved:
                if name in scope:
                    raise Mistake(line, f"{match[0]} has its own meaning here. Give the parameter another name")
                return match[0]
            if name not in scope:
                raise Mistake(line, _unknown(name, meant, scope, reserved))
            names.append(name)
            return GAP

        text = _BRACES.sub(replace, node)
        scope.used.update(names)
        return cls(str(text), tuple(names), node.line)

    def split(self) -> list["Pattern"]:
        """Into words, as a shell would. Values come later, so each stays in its word."""
        names = iter(self.names)
        words = shlex.split(re.sub(r"\\\n *", " ", self.text))
        return [Pattern(word, tuple(next(names) for _ in range(word.count(GAP))), self.line) for word in words]

    def check(self, scope: Scope, *, many: bool = False, results: bool = False) -> Self:
        """Whether this place can take several values, and what is only known once a task has run."""
        several = {name for name in self.names if scope.is_many(name)}
        if len(several) > many:
            fix = "Use it in command, shell or args, or pair the tasks with after_each"
            raise Mistake(self.line, f"{{{max(several)}}} stands for several values, and one is needed here. {fix}")
        for name in filter(scope.is_result, self.names):
            if not results or self.text != GAP:
                raise Mistake(self.line, f"{{{name}}} can only be a whole argument, or be part of a shell script")
        return self

    def fill(self, values: Values) -> str:
        if not self.names:
            return self.text
        first, *rest = self.text.split(GAP)
        return first + "".join([f"{values[name]}{text}" for name, text in zip(self.names, rest, strict=True)])

    def words(self, values: Values) -> list[Any]:
        """One, or one for each of several values."""
        for name in self.names:
            value = values[name]
            if isinstance(value, list):
                return [word for one in value for word in self.words({**values, name: one})]
            if isinstance(value, Future):
                return [value]
        return [self.fill(values)]


def names_in(node: Node) -> set[str]:
    """What may be a placeholder, before it is known which are declared."""
    return {match[2] for text in texts(node) for match in _BRACES.finditer(text) if not match[1]}


def _unknown(name: str, meant: str | None, scope: Scope, reserved: Collection[str]) -> str:
    known = [*scope.parameters, *reserved]
    if meant:
        hint = f"Write {{{meant}}}: a value is filled in as it was typed."
    elif close := closest(name, [*known, *scope.links]):
        hint = f"Did you mean {{{close}}}?"
    elif known:
        hint = f"This entry has {', '.join(f'{{{name}}}' for name in known)}."
    else:
        hint = "Declare it in for_each, or for a template in parameters."
    task, _, part = name.rpartition(".")
    if task and part in ("workdir", "result", "table") and f"{task}.workdir" not in scope:
        hint = f"Name {task!r} in this task's after."
    return f"unknown placeholder {{{name}}}. {hint} To keep the braces, write {{{{{name}}}}}"
