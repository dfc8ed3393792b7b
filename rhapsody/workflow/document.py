"""YAML as it was typed: every value is text, and knows its line."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self, TypeAlias

import yaml

from rhapsody.workflow.mistakes import Mistake, read_text, suggest

MOST_BYTES = 16 << 20
MOST_DEPTH = 32
MOST_ALIASED = 1_000_000
"""Of the values that aliases repeat. A long text counts as one for every 100 characters."""

NO_BREAK_SPACE = "has a no-break space, as text from a web page may. Type a plain one"

_PARSER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_TOO_DEEP = f"lists and mappings are nested more than {MOST_DEPTH} deep, which is the most"
_QUOTE = "put the whole value in quotes"
_OTHER_WORDS = {
    **dict.fromkeys(("walltime", "time", "time_limit"), "timeout"),
    **dict.fromkeys(("depends", "depends_on", "dependencies", "needs"), "after"),
    **dict.fromkeys(("ntasks", "np", "nprocs"), "ranks"),
    **dict.fromkeys(("cpus", "cpus_per_task", "threads"), "cores"),
}
"""Of Slurm and other tools, for which the nearest spelling would be a wrong hint."""


class Text(str):
    line = 0
    style = ""
    """The quote, `|` or `>`. Empty for a bare value."""
    is_joined = False
    """It is bare and was typed on several lines, of which YAML has made one."""

    @classmethod
    def at(cls, line: int, text: str, style: str = "") -> Self:
        node = cls(text)
        node.line, node.style = line, style
        return node

    def line_of(self, position: int) -> int:
        return self.line + 1 + self.count("\n", 0, position) if self.style == "|" else self.line


class Items(list["Node"]):
    line = 0


class Fields(dict[str, "Node"]):
    line = 0

    def line_of(self, key: str) -> int:
        return next((own.line for own in self if own == key and isinstance(own, Text)), self.line)

    def only(self, known: Iterable[str], what: str = "field") -> None:
        for key in self:
            if key not in known:
                hint = suggest(key, sorted(known), f"{what}s")
                if (meant := _OTHER_WORDS.get(key.lower().replace("-", "_"), "")) in known:
                    hint = f"Did you mean {meant!r}?"
                elif ":" in key:
                    hint = "Put a space after the colon."
                raise Mistake(self.line_of(key), f"unknown {what} {key!r:.80}. {hint}")

    def given(self) -> "Fields":
        """Without those that are left empty or `null`."""
        fields = Fields((key, value) for key, value in self.items() if not is_blank(value))
        fields.line = self.line
        return fields


Node: TypeAlias = Text | Items | Fields


def is_blank(node: Node) -> bool:
    return isinstance(node, Text) and not node.style and node in ("", "null")


def describe(node: Node) -> str:
    if isinstance(node, Text):
        return f"the text {node!r:.60}" if node else "nothing"
    return "a list" if isinstance(node, Items) else "a mapping"


def mapping(node: Node, example: str) -> Fields:
    if not isinstance(node, Fields):
        raise Mistake(node.line, f"expected a mapping such as `{example}`, but found {describe(node)}")
    return node


def text_of(node: Node, what: str) -> Text:
    if not isinstance(node, Text):
        hint = f". If it holds ': ' or starts with a bracket, {_QUOTE}"
        raise Mistake(node.line, f"{what} should be one value, but it is {describe(node)}{hint}")
    return node


def texts(node: Node) -> Iterator[Text]:
    """All keys and values."""
    if isinstance(node, Text):
        yield node
    elif isinstance(node, Items):
        for item in node:
            yield from texts(item)
    else:
        for key, value in node.items():
            yield from (*texts(key), *texts(value)) if isinstance(key, Text) else texts(value)


def read_document(file: Path) -> Node:
    text = read_text(file, MOST_BYTES, "Save the file as UTF-8")
    try:
        return _Composer(text).document()
    except yaml.MarkedYAMLError as error:
        raise _syntax_mistake(error, text.split("\n")) from None
    except yaml.reader.ReaderError as error:
        code = error.character if isinstance(error.character, int) else ord(error.character)
        line = text.count("\n", 0, text.find(chr(code))) + 1
        raise Mistake(line, f"YAML takes no control character U+{code:04X}. Delete it") from None


class _Composer:
    """From the parser's events, since PyYAML's own composer has no limits and keeps the last of two equal keys."""

    def __init__(self, text: str) -> None:
        self._events: Iterator[Any] = yaml.parse(text, _PARSER)
        self._anchors: dict[str, tuple[Node, int, int]] = {}
        self._size = self._aliased = self._deepest = 0

    def document(self) -> Node:
        found: Node = Text.at(1, "")
        for event in self._events:
            if isinstance(event, yaml.NodeEvent) and not is_blank(node := self._node(event, 0)):
                if not is_blank(found):
                    raise Mistake(node.line, "a second document starts here. Remove the `---` above")
                found = node
        return found

    def _node(self, event: Any, depth: int) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event.anchor or "", line, depth)
        if event.tag and not (event.tag == "tag:yaml.org,2002:str" and isinstance(event, yaml.ScalarEvent)):
            raise Mistake(line, f"a leading '!' makes a YAML tag, and workflow files have none. To keep it, {_QUOTE}")
        size_before, deepest_before, self._deepest = self._size, self._deepest, 0
        self._reach(depth, line)
        self._size += 1
        node: Node
        if isinstance(event, yaml.ScalarEvent):
            if "\0" in event.value:
                raise Mistake(line, "no command line or file name can hold a NUL character. Delete it")
            node = Text.at(line, event.value, event.style or ("'" if event.tag else ""))
            node.is_joined = not event.style and getattr(event.end_mark, "line", 0) >= line
            self._size += len(node) // 100
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Items(self._children(depth))
        else:
            node = self._mapping(list(self._children(depth)), bool(event.flow_style))
        node.line = line
        if event.anchor:
            self._anchors[event.anchor] = node, self._size - size_before, self._deepest - depth
        self._deepest = max(self._deepest, deepest_before)
        return node

    def _children(self, depth: int) -> Iterator[Node]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _reach(self, depth: int, line: int) -> None:
        if depth > MOST_DEPTH:
            raise Mistake(line, _TOO_DEEP)
        self._deepest = max(self._deepest, depth)

    def _alias(self, name: str, line: int, depth: int) -> Node:
        if name not in self._anchors:
            hint = suggest(name, self._anchors, "anchors")
            raise Mistake(line, f"no anchor &{name} ends above this alias. {hint} To keep a leading '*', {_QUOTE}")
        node, size, height = self._anchors[name]
        self._reach(depth + height, line)
        self._size += size
        self._aliased += size
        if self._aliased > MOST_ALIASED:
            raise Mistake(line, f"aliases repeat more than {MOST_ALIASED:,} values, which is the most. Use for_each")
        return node

    def _mapping(self, children: list[Node], in_braces: bool) -> Node:
        if in_braces and len(children) == 2 and _is_lone_name(*children):
            return Text.at(children[0].line, f"{{{children[0]}}}")  # `ranks: {n}`
        own = Fields()
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Text):
                raise Mistake(key.line, f"a key cannot be {describe(key)}. If these braces are text, {_QUOTE}")
            if key in own:
                cause = f"duplicate key {key!r:.80}, which line {own.line_of(key)} has too"
                fix = "Merge several as `<<: [*a, *b]`" if key == "<<" else "Rename or remove one"
                raise Mistake(key.line, f"{cause}. {fix}")
            own[key] = value
        merged = own.pop("<<", Items())
        for source in merged if isinstance(merged, Items) else [merged]:
            for name, value in mapping(source, "<<: *defaults").items():
                own.setdefault(name, value)
        return own


def _is_lone_name(key: Node, value: Node) -> bool:
    return isinstance(key, Text) and not key.style and ":" not in key and value == "" and is_blank(value)


def _syntax_mistake(error: yaml.MarkedYAMLError, lines: list[str]) -> Mistake:
    problem, context = error.problem or "", error.context or ""
    found = min(error.problem_mark.line if error.problem_mark else 0, len(lines) - 1)
    began = min(error.context_mark.line, found) if error.context_mark else found
    line, text = found, lines[found]
    if re.match(r" *\t", text) or "'\\t'" in problem:
        return Mistake(line + 1, "a tab indents this line, and YAML takes only spaces. Replace it")
    if "nesting depth" in problem:  # libyaml looks ahead, so its own limit can come first
        return Mistake(line + 1, _TOO_DEEP)
    if "\xa0" in lines[began] + text + lines[max(0, found - 1)]:
        line = next(near for near in (found, began, found - 1) if "\xa0" in lines[near])
        fix = f"This line {NO_BREAK_SPACE}"
    elif text.startswith("```"):
        fix = "This line is Markdown's. Remove it"
    elif "escape" in problem or "hexdecimal" in problem:
        fix = "A backslash is special in double quotes. Use single ones"
    elif "quoted scalar" in context:
        line, fix = began, "Close the quote that opens here"
    elif "simple key" in context:
        line, fix = began, "Write `key: value`, with a space after the colon, or indent the line"
    elif "flow" in context and re.search(r"[^\s\[,]\{|\}[^\s\]},]", text):
        fix = "Inside [...] or {...}, put a value that holds a placeholder in quotes"
    elif "flow" in context:
        line, fix = began, "Close the bracket that opens here, and quote values in it that hold any of ,:[]{}"
    elif "mapping values" in problem:
        fix = f"Check the indentation and the colon on the line above. If a value holds ': ', {_QUOTE}"
    elif re.search(r"[:-] +[\"'{\[*&%@`|>]", text):
        fix = f"Check the indentation. If a value starts with a placeholder, a quote or a symbol, {_QUOTE}"
    else:
        fix = "Check the indentation: the keys of one mapping start in one column"
    return Mistake(line + 1, f"this is not valid YAML: {problem}. {fix}")
