"""A template's parameters, in the words of JSON Schema."""

import re
from math import isfinite
from typing import Any, Literal, Self

from pydantic import model_validator

from rhapsody.specs.base import Spec
from rhapsody.workflow import functions
from rhapsody.workflow.document import Fields, Items, Node
from rhapsody.workflow.fields import build, checked, plain

MOST_CHARACTERS = 1000

_TYPES = {"number": (int, float), "integer": (int,), "string": (str,), "boolean": (bool,)}
_WORDS = {"number": "a number", "integer": "a whole number", "string": "a text", "boolean": "true or false"}


class Parameter(Spec):
    type: Literal["number", "integer", "string", "boolean"] | None = None
    enum: tuple[str | bool | int | float, ...] | None = None
    minimum: int | float | None = None
    maximum: int | float | None = None
    pattern: re.Pattern[str] | None = None
    default: str | bool | int | float | None = None
    description: str | None = None

    @property
    def is_free_text(self) -> bool:
        return self.type == "string" and self.enum is None

    def complaint(self, value: Any) -> str:
        """Empty for a good value."""
        if self.enum is not None and (type(value) is bool, value) not in [
            (type(one) is bool, one) for one in self.enum
        ]:
            return f"{value!r:.80} is not allowed. Give {self.wanted()}"
        if self.type and type(value) not in _TYPES[self.type]:
            return f"{value!r:.80} has the wrong type. Give {_WORDS[self.type]}"
        if isinstance(value, str):
            return self._of_text(value) if self.is_free_text else ""
        if self.minimum is not None and value < self.minimum:
            return f"{value!r:.80} is too small. Give at least {self.minimum}"
        if self.maximum is not None and value > self.maximum:
            return f"{value!r:.80} is too large. Give at most {self.maximum}"
        return ""

    def wanted(self) -> str:
        return f"one of {', '.join(map(repr, self.enum))}" if self.enum else _WORDS[str(self.type)]

    def as_schema(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)

    def _of_text(self, text: str) -> str:
        if len(text) > MOST_CHARACTERS or "\0" in text:
            return f"this text is too long, or holds a NUL. Give at most {MOST_CHARACTERS:,} other characters"
        if self.pattern:
            fits = self.pattern.fullmatch(text)
            return "" if fits else f"{text!r:.80} is not allowed. Give a text that matches {self.pattern.pattern}"
        return f"a program could take {text!r:.80} for an option. Start it without '-'" if text.startswith("-") else ""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not (self.type or self.enum):
            raise ValueError("a parameter needs a type (number, integer, string or boolean), or values as enum")
        bounds = [bound for bound in (self.minimum, self.maximum) if bound is not None]
        if bounds and not (
            self.type in ("number", "integer") and all(map(isfinite, bounds)) and bounds == sorted(bounds)
        ):
            raise ValueError("minimum and maximum bound a number or an integer, and the first is the lower")
        if self.pattern and not self.is_free_text:
            raise ValueError("pattern is for the type string")
        if self.default is not None and (complaint := self.complaint(self.default)):
            raise ValueError(f"default: {complaint}")
        return self


def read_parameter(node: Node) -> Parameter:
    """A type alone, a list of values, or a mapping."""
    if not isinstance(node, Fields):
        line, node = node.line, Fields({"enum" if isinstance(node, Items) else "type": node})
        node.line = line
    node = checked(Parameter, node)
    as_text = ("pattern", "description", *(("enum", "default") if node.get("type") == "string" else ()))
    fields = {str(key): plain(value) if key in as_text else functions.constant(value) for key, value in node.items()}
    return build(Parameter, fields, node)
