"""Counts a run's tasks as they go, so that `rhapsody status` need not read a million records afterwards."""

from collections import Counter, defaultdict
from collections.abc import Callable, Container
from typing import NamedTuple

from msgspec.structs import replace

from rhapsody.messages import records
from rhapsody.messages.control import NodeLost
from rhapsody.messages.tasks import Outcome
from rhapsody.messages.values import Failure

MOST_FAILURES = 10

Failed = tuple[int, str, Failure]


class Counts(NamedTuple):
    by_name: dict[str, dict[str, int]]
    """By state."""
    replayed: int
    failures: list[Failed]
    joules_by_name: dict[str, float]


def totals(by_name: dict[str, dict[str, int]]) -> dict[str, int]:
    return {state: sum(states.get(state, 0) for states in by_name.values()) for state in records.STATES}


def _first_failures(failed: list[Failed]) -> list[Failed]:
    """The causes before what followed from them."""
    return sorted(failed, key=lambda entry: (entry[2].reason == "dependency", entry[0]))[:MOST_FAILURES]


class Tallier:
    """Of the latest run. The controller spares `apply` its two hottest records, by `submitted` and `settled`."""

    def __init__(self) -> None:
        self._begin(records.RunStarted(0.0, "", []))

    def _begin(self, started: records.RunStarted) -> None:
        self._started = started
        self._lost: list[NodeLost] = []
        self._names: dict[int, str] = {}
        """Of the unfinished tasks."""
        self._all: defaultdict[str, int] = defaultdict(int)
        self._replayed = 0
        self._unsuccessful: Counter[tuple[str, str]] = Counter()
        self._failed: list[Failed] = []
        self._joules: defaultdict[str, float] = defaultdict(float)

    def apply(self, record: records.Record) -> None:
        if isinstance(record, Outcome):
            self.settled([record])
        elif isinstance(record, records.Submitted):
            self.submitted(record)
        elif isinstance(record, records.Replayed):
            self._all[record.name] += len(record.tasks)
            self._replayed += len(record.tasks)
        elif isinstance(record, records.RunStarted):
            self._begin(record)
        elif isinstance(record, NodeLost):
            self._lost.append(record)
        elif isinstance(record, records.Retried):
            self._charge(self._names[record.outcome.task], record.outcome)

    def submitted(self, record: records.Submitted) -> None:
        names, name = self._names, record.name
        self._all[name] += len(record.tasks)
        for task, _, _ in record.tasks:
            names[task] = name

    def settled(self, outcomes: list[Outcome]) -> None:
        take = self._names.pop
        for outcome in outcomes:
            name = take(outcome.task)
            if outcome.usage:
                self._charge(name, outcome)
            if failure := outcome.failure:
                self._unsuccessful[name, "cancelled" if failure.reason == "cancelled" else "failed"] += 1
                if failure.reason != "cancelled":
                    self._failed.append((outcome.task, name, replace(failure, detail="", exception=None)))
        if len(self._failed) > 10 * MOST_FAILURES:
            self._failed = _first_failures(self._failed)

    def counts(self, state_of: Callable[[int], str]) -> Counts:
        """`state_of` is asked about the unfinished tasks."""
        by_name = {name: Counter(done=total) for name, total in self._all.items()}
        unfinished = Counter((name, state_of(task)) for task, name in self._names.items())
        for (name, state), number in (self._unsuccessful + unfinished).items():
            by_name[name].update({state: number, "done": -number})
        without_zeros = {name: dict(+states) for name, states in by_name.items()}
        return Counts(without_zeros, self._replayed, _first_failures(self._failed), self._joules)

    def tally(self, ended: records.RunEnded, posted: Container[int]) -> records.Tally:
        by_name, _, failures, joules = self.counts(lambda task: "waiting" if task in posted else "cancelled")
        return records.Tally(self._started, ended, self._lost, by_name, failures, joules)

    def _charge(self, name: str, outcome: Outcome) -> None:
        if outcome.usage and outcome.usage.joules is not None:
            self._joules[name] += outcome.usage.joules
