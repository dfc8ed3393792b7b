"""`after` and `after_each`: which tasks wait for which."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from rhapsody.workflow.document import Fields, Items, Text, text_of
from rhapsody.workflow.mistakes import Mistake, suggest, within
from rhapsody.workflow.sweeps import Row, Sweep

MOST_DEPENDENCIES = 10_000_000


@dataclass
class Link:
    """From a task to one that it comes after."""

    name: str
    sweep: Sweep
    many: bool
    pairs: Sequence[Sequence[int]] | None = None
    """For each own row, the other's rows that it waits for. None if that is all of them."""

    def rows_for(self, index: int) -> Sequence[int]:
        return range(self.sweep.size) if self.pairs is None else self.pairs[index]


def named(node: Fields, key: str) -> list[Text]:
    value = node.get(key, Items())
    return [text_of(name, f"each name in {key}") for name in (value if isinstance(value, Items) else [value])]


def in_order(tasks: dict[str, Fields], services: Collection[str]) -> list[str]:
    """As in the file, but with each task behind those that it comes after."""
    earlier = {}
    for name, node in tasks.items():
        with within(f"tasks.{name}"):
            earlier[name] = [*named(node, "after"), *named(node, "after_each")]
            for other in earlier[name]:
                if other not in tasks:
                    raise Mistake(other.line, f"unknown dependency {other!r:.80}. {_hint(other, tasks, services)}")
    done: dict[str, None] = {}
    for first in tasks:
        path: dict[str, Iterator[Text]] = {first: iter(earlier[first])}
        while path:
            last = next(reversed(path))
            following = next(path[last], None)
            if following is None:
                done[path.popitem()[0]] = None
            elif following in path:
                cycle = " after ".join([last, *list(path)[list(path).index(following) :]])
                with within(f"tasks.{last}"):
                    raise Mistake(following.line, f"a cycle, in which no task can start: {cycle}. Remove one after")
            elif following not in done:
                path[str(following)] = iter(earlier[following])
    return list(done)


def _hint(name: str, tasks: Collection[str], services: Collection[str]) -> str:
    if name in services:
        return "That is a service, and a call to it waits until it is ready. Remove it here."
    if len(several := name.replace(",", " ").split()) > 1 and all(one in tasks for one in several):
        return f"Write [{', '.join(several)}]."
    return suggest(name, tasks, "tasks")


def paired(name: Text, theirs: Sweep, ours: Sweep) -> Link:
    """Rows pair up if they agree on the parameters that both have."""
    if ours is theirs:
        return Link(str(name), theirs, False, [(index,) for index in range(ours.size)])
    shared = [parameter for parameter in ours.names if parameter in theirs.names]
    if not shared:
        has = ", ".join(theirs.names) or "no for_each"
        cause = f"after_each pairs tasks by their parameters, but this one shares none with {name!r}, which has {has}"
        raise Mistake(name.line, f"{cause}. Use the same names, or use after")
    groups: defaultdict[Row, list[int]] = defaultdict(list)
    for index, key in enumerate(_keys(theirs, shared)):
        groups[key].append(index)
    many, pairs = len(shared) < len(theirs.names), []
    for key in _keys(ours, shared):
        pairs.append(group := groups[key])
        if not group or (len(group) > 1 and not many):
            fix = "Add a parameter that tells them apart" if group else "Spell the values alike in both"
            cause = f"{name!r} has {len(group) or 'no'} tasks with {Sweep(tuple(shared)).label(key)}"
            raise Mistake(name.line, f"after_each: {cause}. {fix}, or leave out this task's for_each")
    return Link(str(name), theirs, many, pairs)


def _keys(sweep: Sweep, names: list[str]) -> Iterator[Row]:
    columns = list(map(sweep.names.index, names))
    return (tuple(row[column] for column in columns) for row in sweep.rows())
