"""From the fields of an entry to a spec, with each complaint of the spec traced to its line."""

import re
from collections.abc import Collection, Iterator
from typing import Any, TypeVar, get_args

from rhapsody.specs.base import InvalidFields, Spec
from rhapsody.workflow.document import Fields, Items, Node, Text
from rhapsody.workflow.mistakes import Mistake
from rhapsody.workflow.placeholders import Pattern, Scope, Values

SpecT = TypeVar("SpecT", bound=Spec)


def checked(kind: type[Spec], node: Fields, extra: Collection[str] = ()) -> Fields:
    """The fields that are given, if all are known, also in specs that are fields."""
    node.only({*kind.model_fields, *extra})
    fields = node.given()
    for name, value in fields.items():
        if name in kind.model_fields and isinstance(value, Fields):
            for inner in _specs_in(kind.model_fields[name].annotation):
                fields[name] = checked(inner, value)
    return fields


def _specs_in(annotation: Any) -> Iterator[type[Spec]]:
    for option in (annotation, *get_args(annotation)):
        if isinstance(option, type) and issubclass(option, Spec):
            yield option


def plain(node: Node) -> Any:
    """Text stays text. It is for the spec to read a number from it."""
    if isinstance(node, Text):
        return str(node)
    if isinstance(node, Items):
        return list(map(plain, node))
    return {str(key): plain(value) for key, value in node.items()}


def with_patterns(node: Node, scope: Scope, reserved: Collection[str] = (), many: bool = False) -> Any:
    if isinstance(node, Text):
        return Pattern.parse(node, scope, reserved).check(scope, many=many)
    if isinstance(node, Items):
        return [with_patterns(item, scope, reserved, many=True) for item in node]
    return {
        with_patterns(key, scope): with_patterns(value, scope) for key, value in node.items() if isinstance(key, Text)
    }


def filled(tree: Any, values: Values) -> Any:
    if isinstance(tree, Pattern):
        return tree.fill(values)
    if isinstance(tree, list):
        return [
            word for item in tree for word in (item.words(values) if type(item) is Pattern else [filled(item, values)])
        ]
    return {key.fill(values): filled(value, values) for key, value in tree.items()}


def build(kind: type[SpecT], fields: dict[str, Any], node: Fields) -> SpecT:
    try:
        return kind(**fields)
    except InvalidFields as error:
        path, cause = error.problems[0]
        if not path:  # about several fields, of which the first that it names will do
            path = tuple(word for word in re.findall(r"\w+", cause) if word in node)[:1]
        raise Mistake(_line_of(node, path), _in_yaml_terms(cause)) from None


def _line_of(node: Node, path: tuple[int | str, ...]) -> int:
    line = node.line
    for part in path:
        if isinstance(node, Fields) and isinstance(part, str) and part in node:
            line, node = node.line_of(part), node[part]
        elif isinstance(node, Items) and isinstance(part, int) and part < len(node):
            node = node[part]
            line = node.line
    return line


def _in_yaml_terms(cause: str) -> str:
    cause = re.sub(r"\b(sandbox|runtime)=('?)(\w+)\2", lambda match: f"`{match[1]}: {match[3].lower()}`", cause)
    cause = re.sub(r", unable to (parse|interpret) [\w ]+", "", cause)
    for python, words in _WORDS.items():
        cause = cause.replace(python, words)
    return cause


_WORDS = {
    "a valid integer": "a whole number",
    "a valid number": "a number",
    "a valid boolean": "true or false",
    "a valid string": "one value (put it in quotes if it holds ': ')",
    "a valid tuple": "a list",
    "a valid dictionary or instance of": "a mapping with the fields of",
    "a valid dictionary": "a mapping such as {name: value}",
}
