"""Shell scripts with placeholders. A value reaches bash in a variable, so it is never parsed as code."""

import re
import shlex
from typing import Any

from rhapsody.workflow.mistakes import Mistake
from rhapsody.workflow.placeholders import GAP, Pattern, Scope, Values
from rhapsody.workflow.quoting import Demand, Quoting, Unquotable, scan

_AROUND: dict[Quoting, str] = {"bare": '"%s"', "single": "'\"%s\"'", "ansi": "'\"%s\"$'"}
_DEMANDS = {
    "number": (re.compile(r"[-+]?[0-9]+"), "in shell arithmetic, which takes whole numbers. Compute with awk or bc"),
    "plain": (
        re.compile(r"[\w.,:+/=@%-]+"),
        "where a shell would run it as code. Pass it to that command as an argument of its own, or through env",
    ),
}


class Script:
    def __init__(self, pattern: Pattern, scope: Scope) -> None:
        self._line = pattern.line
        if re.search(rf"\{{(-?\w+|{GAP})\.\.(\w+\.\.)?{GAP}|\{{{GAP}\.\.\w", pattern.text):
            raise Mistake(self._line, "bash takes only fixed numbers in {a..b}. Write $(seq a b)")
        try:
            text, self._gaps = scan(pattern.text) if pattern.names else (pattern.text, [])
        except Unquotable as error:
            raise Mistake(self._line, str(error)) from None
        self._pieces = text.split(GAP)
        self._fillers = [self._filler(index, name, scope) for index, name in enumerate(pattern.names)]
        # Single values first, where resume can tell which argument each is, and so the files that they spell.
        distinct = sorted(dict.fromkeys(self._fillers), key=lambda filler: scope.is_many(filler.names[0]))
        self._variables = {filler: f"_rh{number}" for number, filler in enumerate(distinct, 1)}
        self._many = {filler for filler in self._variables if scope.is_many(filler.names[0])}
        self._results = {name for name in pattern.names if scope.is_result(name)}
        self._demands = [(name, gap.demand) for name, gap in zip(pattern.names, self._gaps, strict=True) if gap.demand]

    def taking_arguments(self) -> str:
        """The script for all rows. It first takes `arguments` away, on its own first line, so line numbers hold."""
        taking = (
            f'{variable}=("${{@:2:$1}}"); shift $(($1 + 1)); ' if filler in self._many else f"{variable}=$1; shift; "
            for filler, variable in self._variables.items()
        )
        return "".join(taking) + self._body()

    def arguments(self, values: Values) -> list[Any]:
        self._check(values)
        arguments: list[Any] = []
        for filler in self._variables:
            words = filler.words(values)
            arguments += [str(len(words)), *words] if filler in self._many else words
        return arguments

    def assigning(self, values: Values) -> str:
        """The script for one row, where it can have no arguments."""
        self._check(values)
        assignments = (f"{name}={shlex.quote(filler.fill(values))}; " for filler, name in self._variables.items())
        return "".join(assignments) + self._body()

    def shown(self, values: Values) -> str:
        """As a person would have typed it."""
        words = (
            " ".join(_typed(word, gap.quoting) for word in filler.words(values))
            for filler, gap in zip(self._fillers, self._gaps, strict=True)
        )
        return self._joined(list(words))

    def _filler(self, index: int, name: str, scope: Scope) -> Pattern:
        """Several values are a word each, and each takes along the path that follows."""
        if not scope.is_many(name):
            return Pattern(GAP, (name,), self._line)
        before, after = self._pieces[index : index + 2]
        path = "" if scope.is_result(name) else re.split(r"[^\w./+=@%-]", after)[0]
        rest = after[len(path) :]
        starts = re.search(r"[\s(]\Z", before) or (index == 0 and not before)
        ends = re.match(r"[\s;&|<>)`]", rest) or (index == len(self._gaps) - 1 and not rest)
        if self._gaps[index].quoting != "comment" and not (self._gaps[index].quoting == "bare" and starts and ends):
            fix = f'Write it without quotes as a word of its own, as in `for x in {{{name}}}; do ... "$x"; done`'
            raise Mistake(self._line, f"{{{name}}} stands for several values. {fix}")
        self._pieces[index + 1] = rest
        return Pattern(GAP + path, (name,), self._line)

    def _check(self, values: Values) -> None:
        for name, demand in self._demands:
            if name in self._results:
                raise Mistake(self._line, f"{{{name}}} cannot be checked, and it stands {_DEMANDS[demand][1]}")
            check_demand(name, values, demand, self._line)

    def _body(self) -> str:
        references = []
        for filler, gap in zip(self._fillers, self._gaps, strict=True):
            reference = f"${{{self._variables[filler]}{'[@]' if filler in self._many else ''}}}"
            references.append(_AROUND.get(gap.quoting, "%s") % reference)
        return self._joined(references)

    def _joined(self, fillings: list[str]) -> str:
        return "".join(piece + filling for piece, filling in zip(self._pieces, [*fillings, ""], strict=True))


def check_demand(name: str, values: Values, demand: Demand, line: int) -> None:
    allowed, where = _DEMANDS[demand]
    value = values[name]
    for one in value if isinstance(value, list) else [value]:
        if not allowed.fullmatch(one):
            raise Mistake(line, f"{{{name}}} is {one!r:.80}, and it stands {where}")


def _typed(value: str, quoting: Quoting) -> str:
    match quoting:
        case "single":
            return value.replace("'", "'\\''")
        case "double" | "document" | "ansi":
            special = {"double": r'[\\$`"]', "document": r"[\\$`]", "ansi": r"[\\']"}[quoting]
            return re.sub(special, r"\\\g<0>", value)
        case "comment":
            return value.replace("\n", " ")
    return shlex.quote(value)
