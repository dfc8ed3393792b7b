"""Finds how bash reads each gap of a script."""

import re
from dataclasses import dataclass
from typing import Literal

from rhapsody.workflow.placeholders import GAP

Quoting = Literal["bare", "double", "single", "ansi", "document", "comment"]
Demand = Literal["", "number", "plain"]

_SHELL_NAME = r"(?:ba|da|z|k|c|tc)?sh"
_SHELL = rf'(?:^|[\s/])(?:{_SHELL_NAME}|"?\$\{{?(?:SHELL|BASH)\}}?"?)'
_OPTIONS = r"(?:\s+(?:-[a-z]*[oO]\s+\w+|-[\w-]+))*"
_READING = rf"{_OPTIONS}(?:\s+-s\b[^|<>]*)?"
RUNS_ITS_ARGUMENT = re.compile(rf"{_SHELL}{_OPTIONS}\s+-[a-z]*c[a-z]*{_OPTIONS}\s+")
RUNS_REMOTELY = re.compile(r"(?:^|[\s/])ssh\s")
_QUOTED = re.compile(r"""\\['"\\]|\$'(?:\\.|[^'\\])*'|'[^']*'?|"(?:\\.|[^"\\])*"?""", re.DOTALL)
_LEADING = r"if|elif|then|else|while|until|do|time|command|builtin|exec|!|\{|\w+=\S*"
_EVALUATES = re.compile(rf"\s*(?:(?:{_LEADING})\s+)*(?:eval|let|trap|(?:declare|local) +-\w*i)\s")
_PIPELINE = re.compile(r"""(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[<>]&|\|(?!\|)\s*|[^\n;&|])*""", re.DOTALL)
_FEEDS_A_SHELL = re.compile(rf"{_SHELL}{_READING}\s*<<|\|\s*(?:\S*/)?{_SHELL_NAME}{_READING}\s*(?:$|[|>)])")
_COMPARES_NUMBERS = re.compile(r"\s-(?:eq|ne|lt|le|gt|ge|v)\s")
_DELIMITER = re.compile(r"""<<(-?)[ \t]*((?:'[^']*'|"[^"]*"|\\.|[^\s;&|<>()])+)""")
_TAKES_A_WORD = re.compile(r"[#!]?(?:\w+|[@*])(?:\[[^\]]*\])?(?::?[-=+?]|[#%/^,])")


class Unquotable(Exception):
    pass


@dataclass(frozen=True)
class Gap:
    quoting: Quoting
    demand: Demand
    """Where bash evaluates even a quoted value."""


def scan(script: str) -> tuple[str, list[Gap]]:
    """An equal script in which a variable can stand in each gap, and those gaps."""
    scanner = _Scanner(script)
    try:
        scanner.code("", "")
    except RecursionError:
        raise Unquotable("this script is nested too deeply") from None
    if len(scanner.gaps) != script.count(GAP):
        raise Unquotable("a placeholder cannot follow a backslash. To keep the braces, double them: {{name}}")
    return scanner.text, scanner.gaps


class _Scanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.gaps: list[Gap] = []
        self._at = 0

    def code(self, end: str, demand: Demand) -> None:
        command, open_cases, test = self._at, 0, ""
        documents: list[tuple[int, Demand]] = []
        while self._at < len(self.text):
            start, so_far = self._at, self.text[command : self._at]
            starts_word = not so_far or so_far[-1] in " \t"
            if not so_far:
                piped = demand or self._demand_of_pipeline()
            here = piped or _demand_of(so_far, test)
            if end and not (end == ")" and open_cases) and self._take(end):
                return
            if starts_word and self._take("#"):
                self._literal("\n", "comment", "")
                self._at -= self.text[self._at - 1] == "\n"
            elif self._take("<<<"):
                pass
            elif match := _DELIMITER.match(self.text, start):
                documents.append((start, here))
                self._at = match.end()
            elif self._take("(("):
                self._arithmetic("(", ")", 2)
            elif self._take("("):
                self.code(")", demand)
            elif self.text[start] in "\n;&|)":  # a lone ")" ends a pattern of `case`
                self._at += 1
                while self.text[start] == "\n" and documents:
                    moved = self._document(*documents.pop(0))
                    documents = [(position + moved, inner) for position, inner in documents]
                command = self._at
            elif not self._quoted(here) and not self._expansion("bare", here):
                if starts_word and (word := re.match(r"(case|\[\[)\s|(esac|\]\])", self.text[start : start + 5])):
                    open_cases = max(0, open_cases + (word[1] == "case") - (word[2] == "esac"))
                    test = self.text[start:].partition("]]")[0] if word[1] == "[[" else ""
                self._at += 1

    def _demand_of_pipeline(self) -> Demand:
        pipeline = _PIPELINE.match(self.text, self._at)
        return "plain" if pipeline and _FEEDS_A_SHELL.search(pipeline[0]) else ""

    def _take(self, text: str) -> bool:
        found = self.text.startswith(text, self._at)
        self._at += len(text) * found
        return found

    def _quoted(self, demand: Demand) -> bool:
        if self._take("'"):
            self._literal("'", "single", demand)
        elif self._take("$'"):
            self._literal("'", "ansi", demand)
        elif self._take('"'):
            self._expanding('"', "double", demand)
        else:
            return False
        return True

    def _literal(self, end: str, quoting: Quoting, demand: Demand) -> None:
        while self._at < len(self.text) and not self._take(end):
            if self.text[self._at] == GAP:
                self.gaps.append(Gap(quoting, demand))
            self._at += 2 if quoting == "ansi" and self.text[self._at] == "\\" else 1

    def _expanding(self, end: str, quoting: Quoting, demand: Demand) -> None:
        while self._at < len(self.text) and not (end and self._take(end)):
            if not self._expansion(quoting, demand):
                self._at += 1

    def _expansion(self, quoting: Quoting, demand: Demand) -> bool:
        """What is special both in and out of double quotes."""
        if self._take(GAP):
            self.gaps.append(Gap(quoting, demand))
        elif self._take("\\"):
            self._at += 1
        elif self._take("$(("):
            self._arithmetic("(", ")", 2)
        elif self._take("$["):
            self._arithmetic("[", "]", 1)
        elif self._take("$("):
            self.code(")", demand and "plain")
        elif self._take("`"):
            self.code("`", demand and "plain")
        elif self._take("${"):
            self._parameter(quoting, demand)
        else:
            return False
        return True

    def _arithmetic(self, opening: str, closing: str, depth: int) -> None:
        while depth and self._at < len(self.text):
            if not self._expansion("double", "number"):
                depth += (self.text[self._at] == opening) - (self.text[self._at] == closing)
                self._at += 1

    def _parameter(self, quoting: Quoting, demand: Demand) -> None:
        """After `${`. A subscript or an offset is arithmetic."""
        start = self._at
        while self._at < len(self.text) and not self._take("}"):
            is_word = _TAKES_A_WORD.match(self.text, start, self._at)
            here = demand if is_word else "number"
            is_literal = quoting != "bare" and self.text[self._at] == "'"
            if is_literal or not (self._quoted(here) or self._expansion("bare" if is_word else "double", here)):
                self._at += 1

    def _document(self, operator: int, demand: Demand) -> int:
        """Reads the body of a here-document. Gives how far the text after its operator has moved."""
        match = _DELIMITER.match(self.text, operator)
        assert match
        word = re.sub(r"""['"\\]""", "", match[2])
        if GAP in word:
            raise Unquotable("a placeholder cannot end a here-document. Use a fixed word")
        indent = r"\t*" if match[1] else ""
        last = re.compile(rf"(?m)^{indent}{re.escape(word)}$").search(self.text, self._at)
        stop, after = last.span() if last else (len(self.text),) * 2
        body, moved = self.text[self._at : stop], 0
        if GAP in body:
            if word != match[2]:
                if not re.fullmatch(r"[\w.-]+", word):
                    raise Unquotable("end a here-document that holds a placeholder with a simple word, such as EOF")
                # A quoted word would keep the variables from expanding, so the body is escaped in its place.
                body, moved = re.sub(r"[\\$`]", r"\\\g<0>", body), len(word) - len(match[2])
            inner = _Scanner(body)
            inner._expanding("", "document", demand)
            self.gaps += inner.gaps
            head = self.text[: match.start(2)] + word + self.text[match.end(2) : self._at] + inner.text
            self.text, after = head + self.text[stop:], len(head) + after - stop
        self._at = after + 1
        return moved


def _demand_of(command: str, test: str) -> Demand:
    """Of a value that follows the start of a `command`, perhaps inside `[[ test ]]`."""
    command = command.replace("\\\n", " ")
    if RUNS_REMOTELY.search(_QUOTED.sub("_", command)):
        return "plain"
    if _EVALUATES.match(command) or _COMPARES_NUMBERS.search(test) or re.search(r"\w\[[^\]\s]*$", command[-80:]):
        return "plain"
    match = RUNS_ITS_ARGUMENT.search(command)
    return "plain" if match and not re.match(r"""(?:'[^']*'|"[^"]*"|[^\s'"])+\s""", command[match.end() :]) else ""
