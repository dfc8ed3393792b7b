"""From a request's body to one entry for each task. An entry is what the journal keeps."""

import re
from collections import defaultdict
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from rhapsody.api.problems import Problem
from rhapsody.workflow import functions
from rhapsody.workflow.data import BadField, as_document, joined
from rhapsody.workflow.mistakes import suggest
from rhapsody.workflow.placeholders import names_in
from rhapsody.workflow.steps import KINDS
from rhapsody.workflow.sweeps import read_sweep

MOST_TASKS = 10_000
RESULT_OF, SANDBOX_OF, AS_TYPED = "result_of", "sandbox_of", "as_typed"

Entry = dict[str, Any]
Placed = tuple[str, Entry]
"""With its path in the body."""

_OF_THE_AGENT = ("template", "parameters", "after")
_LINK = re.compile(rb'"(?:after|result_of|sandbox_of)"')
_OF_A_LINK_IN_A_FILE = re.compile(r"\{([^{}]+)\.(?:workdir|result|table)\}")


def is_link(value: object) -> bool:
    return isinstance(value, dict) and len(value) == 1 and value.keys() <= {RESULT_OF, SANDBOX_OF}


def may_link(encoded: bytes) -> bool:
    return bool(_LINK.search(encoded))


def listed(body: object, is_agent: bool) -> list[Placed]:
    given: list[tuple[str, Any]] = (
        [(f"[{at}]", one) for at, one in enumerate(body)] if isinstance(body, list) else [("", body)]
    )
    if not 0 < len(given) <= MOST_TASKS:
        raise BadField("", f"the list has {len(given):,} tasks. Send from 1 to {MOST_TASKS:,} at a time")
    for path, entry in given:
        if not isinstance(entry, dict):
            raise BadField(path, f'{entry!r:.60} is no task. Give an object such as {{"command": "echo hello"}}')
        if "tasks" in entry:
            raise BadField(joined(path, "tasks"), "the body is the list itself. Send it without an object around it")
        if is_agent or "template" in entry:
            for field in sorted(entry.keys() - _OF_THE_AGENT, key=lambda field: field not in (*KINDS, "pickle")):
                fix = 'Send only "template", "after", and "parameters" with the values that GET /v1/templates names'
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


def with_ids(entries: list[Placed], first: int, swept: Container[str]) -> list[Placed]:
    """Where an entry names earlier ones of its list, it gets their ids. `swept` are the paths that had `for_each`."""
    named: defaultdict[str, list[int]] = defaultdict(list)
    of_sweeps: set[str] = set()

    def ids_of(name: object, field: str) -> list[Any]:
        if not isinstance(name, str):
            return [name]
        if name not in named:
            hint = suggest(name, named, "names") if named else "Give an earlier one that name."
            fix = "Give an id without quotes" if name.isdecimal() else f"{hint} Or give an id"
            raise BadField(field, f"no earlier task of this request has the name {name!r:.80}. {fix}")
        return named[name]

    def linked(kind: str, name: object) -> object:
        links = [{kind: task} for task in ids_of(name, joined(path, "args"))]
        return links[0] if len(links) == 1 and not (isinstance(name, str) and name in of_sweeps) else links

    resolved = []
    for task, (path, entry) in enumerate(entries, first):
        entry = entry | {field: with_links(entry[field], linked) for field in ("args", "kwargs") if field in entry}
        if (after := entry.pop("after", None)) is not None:
            after = after if isinstance(after, list) else [after]
            entry["after"] = [one for name in after for one in ids_of(name, joined(path, "after"))]
            _refuse_links_of_files(path, entry, after)
        if isinstance(name := entry.get("name", entry.get("template")), str):
            named[name].append(task)
            of_sweeps.update([name] * (path in swept))
        resolved.append((path, entry))
    return resolved


def with_links(value: Any, linked: Callable[[str, object], object]) -> Any:
    """Replaces each `{"result_of": ...}` and `{"sandbox_of": ...}`."""
    if isinstance(value, list):
        return [with_links(item, linked) for item in value]
    if not isinstance(value, dict):
        return value
    if is_link(value):
        return linked(*next(iter(value.items())))
    return {key: with_links(item, linked) for key, item in value.items()}


def _refuse_links_of_files(path: str, entry: Entry, after: list[object]) -> None:
    for field in ("command", "shell", "args"):
        for found in _OF_A_LINK_IN_A_FILE.finditer(str(entry.get(field))):
            if found[1] in after:
                fix = f'Put {{"{SANDBOX_OF}": "{found[1]}"}} or {{"{RESULT_OF}": "{found[1]}"}} in args'
                raise BadField(joined(path, field), f"only a workflow file fills in {found[0]}. {fix}")


def _spelled(text: str) -> object:
    """JSON would lose the zero of 1.50, which a command line is to keep."""
    value = functions.typed(text)
    return value if isinstance(value, str) or str(value).lower() == text else {AS_TYPED: str(text)}
