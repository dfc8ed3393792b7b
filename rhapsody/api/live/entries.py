"""From a request's body to one entry for each task. An entry is what the journal keeps."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rhapsody.api.problems import Problem
from rhapsody.workflow import functions
from rhapsody.workflow.data import BadField, as_document, joined
from rhapsody.workflow.mistakes import suggest
from rhapsody.workflow.placeholders import names_in
from rhapsody.workflow.sweeps import read_sweep

MOST_TASKS = 10_000
RESULT_OF, AS_TYPED = "result_of", "as_typed"

Entry = dict[str, Any]
Placed = tuple[str, Entry]
"""With its path in the body."""

_OF_THE_AGENT = ("template", "parameters", "after")


def listed(body: object, is_agent: bool) -> list[Placed]:
    given: list[tuple[str, Any]] = (
        [(f"[{at}]", one) for at, one in enumerate(body)] if isinstance(body, list) else [("", body)]
    )
    if not 0 < len(given) <= MOST_TASKS:
        raise BadField("", f"the list has {len(given):,} tasks. Send from 1 to {MOST_TASKS:,} at a time")
    for path, entry in given:
        if not isinstance(entry, dict):
            raise BadField(path, f'{entry!r:.60} is no task. Give an object such as {{"command": "echo hello"}}')
        if is_agent or "template" in entry:
            for field in entry.keys() - _OF_THE_AGENT:
                fix = 'Send only "template", "parameters" and "after". GET /v1/templates lists the templates'
                if is_agent:
                    raise Problem(403, joined(path, field), "the agent's token can only fill in templates", fix)
                raise BadField(joined(path, field), f"a template's fields are fixed. {fix}")
            if "template" not in entry:
                raise BadField(joined(path, "template"), "it is missing. Name one of those in GET /v1/templates")
    return given


def expanded(given: list[Placed], folder: str) -> list[Placed]:
    """Each row of a `for_each` becomes an entry with `parameters`, so that a later run need not read its table."""
    entries: list[Placed] = []
    for path, entry in given:
        if (rows := entry.get("for_each")) is None:
            entries.append((path, entry))
            continue
        rest = {field: value for field, value in entry.items() if field != "for_each"}
        with as_document(rest, path) as others:
            wanted = names_in(others)
        with as_document(rows, joined(path, "for_each")) as node:
            sweep = read_sweep(node, Path(folder), wanted)
        if len(entries) + sweep.size > MOST_TASKS:
            cause = f"the request makes more than {MOST_TASKS:,} tasks. Split it"
            raise BadField(joined(path, "for_each"), cause)
        for row in sweep.rows():
            entries.append((path, rest | {"parameters": dict(zip(sweep.names, map(_spelled, row), strict=True))}))
    return entries


def with_ids(entries: list[Placed], first: int) -> list[Placed]:
    """Where an entry names earlier ones of its list, it gets their ids."""
    named: defaultdict[str, list[int]] = defaultdict(list)

    def ids_of(name: object, field: str) -> list[Any]:
        if not isinstance(name, str):
            return [name]
        if name not in named:
            hint = suggest(name, named, "names earlier in the list")
            raise BadField(field, f"no earlier task of this request is named {name!r:.80}. {hint} Or give an id")
        return named[name]

    def result_of(name: object) -> object:
        results = [{RESULT_OF: task} for task in ids_of(name, joined(path, "args"))]
        return results[0] if len(results) == 1 else results

    resolved = []
    for task, (path, entry) in enumerate(entries, first):
        entry = entry | {field: with_results(entry[field], result_of) for field in ("args", "kwargs") if field in entry}
        if (after := entry.pop("after", None)) is not None:
            after = after if isinstance(after, list) else [after]
            entry["after"] = [one for name in after for one in ids_of(name, joined(path, "after"))]
        if isinstance(name := entry.get("name", entry.get("template")), str):
            named[name].append(task)
        resolved.append((path, entry))
    return resolved


def with_results(value: Any, result_of: Callable[[object], object]) -> Any:
    """Replaces each `{"result_of": ...}`."""
    if isinstance(value, list):
        return [with_results(item, result_of) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and RESULT_OF in value:
        return result_of(value[RESULT_OF])
    return {key: with_results(item, result_of) for key, item in value.items()}


def _spelled(text: str) -> object:
    """JSON would lose the zero of 1.50, which a command line is to keep."""
    value = functions.typed(text)
    return value if isinstance(value, str) or str(value).lower() == text else {AS_TYPED: str(text)}
