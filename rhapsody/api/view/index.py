"""The replay of a journal. It holds a few numbers for each task, and the offsets at which to read the rest."""

from array import array
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from rhapsody.api.view import events
from rhapsody.api.view.events import POSTED, Events
from rhapsody.api.view.secrecy import hidden
from rhapsody.api.view.table import ABSENT, CANCELLED, DONE, FAILED, READY, RUNNING, WAITING, Kind, Table, numbers
from rhapsody.api.view.usage import Holding, Usage
from rhapsody.messages import records
from rhapsody.messages.allocation import Shape
from rhapsody.messages.control import NodeLost
from rhapsody.messages.tasks import FIRST_CHILD, Fulfil, Outcome

MOST_NAME_CHARACTERS = 200

_ENDINGS = {"preempted": "stopped", "walltime": "stopped", "cancelled": "cancelled"}


class Running(NamedTuple):
    attempt: int
    node: str
    holding: Holding


class Index:
    """It knows the latest run's tasks, and the posted tasks of all runs."""

    def __init__(self) -> None:
        self.events = Events()
        self.kinds: list[Kind] = []
        self.runs: list[Usage] = []
        self.run = Usage(0, records.RunStarted(0.0, "", []))
        self.run_offset = 0
        self.carried_over: set[str] = set()
        """The names of earlier runs' posted tasks whose results the latest run's controller has been told of."""
        self.on_ended: Callable[[int], None] | None = None
        self.room_changes = 0
        """Goes up when what fitted may no longer."""
        self.print_offsets, self.earlier_prints = array("q", [0]), array("I", [0])
        self._kind_numbers: dict[Kind, int] = {}
        self._handlers: dict[type, Callable[[Any, int], object]] = {
            Outcome: self._on_outcome,
            records.Submitted: self._on_submitted,
            records.Posted: self._on_posted,
            records.Replayed: self._on_replayed,
            records.Started: self._on_started,
            records.Retried: self._on_retried,
            records.Printed: self._on_printed,
            Fulfil: self._on_fulfil,
            records.Steered: self._on_steered,
            records.RunStarted: self._on_run_started,
            records.RunEnded: self._on_run_ended,
            records.ServiceSized: self._on_sized,
            NodeLost: self._on_node_lost,
            records.Placed: lambda placed, _: self.run.on_placed(placed),
            records.Traffic: lambda traffic, _: self.run.on_traffic(traffic),
            records.Progress: lambda progress, _: self.run.on_progress(progress),
        }
        self._forget()

    def _forget(self) -> None:
        self.own, self.children = Table(0), Table(FIRST_CHILD)
        self.running: dict[int, Running] = {}
        self.open_posts: dict[int, bool] = {}
        """The unfinished posted tasks, and whether each has been submitted in the latest run."""
        self.failed_posts: list[int] = []
        """Of the latest run."""
        self.requests: dict[tuple[bool, str], int] = {}
        """The `Posted` of each idempotency key. The agent has keys of its own."""
        self.claims: dict[int, float] = {}
        """Of the agent's unfinished tasks."""
        self.agent_seconds = 0.0
        self.steered: dict[tuple[str, str], records.Steered] = {}
        self.lineages: dict[int, str] = {}
        self._leftovers: dict[int, tuple[int, str]] = {}
        """By the offset of an outcome, what a task that replays it takes over: its prints and its lineage."""
        self._blockers: dict[int, int] = {}
        self._dependents: defaultdict[int, list[int]] = defaultdict(list)
        self._fulfilled: set[int] = set()

    @property
    def epoch(self) -> str:
        """Ids mean other tasks once this has changed."""
        return repr(self.runs[0].started.time) if self.runs else ""

    def apply(self, record: records.Record, offset: int) -> None:
        if handler := self._handlers.get(type(record)):
            handler(record, offset)

    def locate(self, task: int) -> tuple[Table, int]:
        return (self.own, task) if task < FIRST_CHILD else (self.children, task - FIRST_CHILD)

    def state_of(self, task: int) -> int:
        table, row = self.locate(task)
        return table.state[row] if 0 <= row < len(table.state) else ABSENT

    def is_posted(self, task: int) -> bool:
        return 0 < task < len(self.own.posted) and self.own.posted[task] > 0

    def conclude(self) -> None:
        """The latest run is over. Its posted tasks wait for the next, and the others count as cancelled."""
        for task, (_, _, holding) in self.running.items():
            self._charge(task, "stopped", self.run.held(holding, self.run.latest))
        self.running.clear()
        self.run.close()
        for table in (self.own, self.children):
            state = numbers(table.state)
            unfinished = (state != ABSENT) & (state < DONE)
            state[unfinished] = np.where(numbers(table.posted)[unfinished], WAITING, CANCELLED)

    def _on_outcome(self, outcome: Outcome, offset: int) -> None:
        task, failure = outcome.task, outcome.failure
        table, row = (self.own, task) if task < FIRST_CHILD else (self.children, task - FIRST_CHILD)
        state = DONE if failure is None else CANCELLED if failure.reason == "cancelled" else FAILED
        table.state[row], table.outcome[row] = state, offset
        self._on_attempt(outcome, kind := table.kind[row])
        if posted := self.open_posts.pop(task, None) is not None:
            self.claims.pop(task, None)
            if state == FAILED:
                self.failed_posts.append(task)
        elif table.printed[row] or task in self.lineages:
            self._leftovers[offset] = table.printed[row], self.lineages.get(task, "")
        self.events.add(task, kind, state + POSTED * posted, outcome.end or self.run.latest)
        if self._dependents:
            self._blockers.pop(task, None)
            self._unblock(task, failure is None)
        if self.on_ended:
            self.on_ended(task)

    def _on_attempt(self, outcome: Outcome, kind: int) -> None:
        running, run = self.running.pop(outcome.task, None), self.run
        name, shape, pool = self.kinds[kind]
        start, end, failure = outcome.start, outcome.end, outcome.failure
        if running and not start:  # its node has not told
            start, end = running.holding.since, run.latest
        if end <= start:
            return
        if end > run.latest:
            run.latest = end
        if pool:
            self._charge(outcome.task, "", shape.cores * (end - start))
            return
        if shape.ranks or shape.gpu_units:
            ranks = running.holding.ranks if running else {outcome.node: shape.ranks or 1}
            seconds = run.held(Holding((False, name), shape, ranks, start), end)
        else:
            run.add_cores((False, name), outcome.node, start, end, shape.cores)
            seconds = shape.cores * (end - start)
        if outcome.usage and outcome.usage.paused:
            paused = seconds * min(outcome.usage.paused / (end - start), 1.0)
            self._charge(outcome.task, "paused", paused)
            seconds -= paused
        self._charge(outcome.task, _ENDINGS.get(failure.reason, "failed") if failure else "done", seconds)

    def _charge(self, task: int, ending: str, core_seconds: float) -> None:
        self.run.core_seconds[ending] += core_seconds
        if task in self.claims:
            self.agent_seconds += core_seconds

    def _on_submitted(self, record: records.Submitted, offset: int) -> None:
        kind = self._kind(record.name, record.shape, record.pool)
        tasks = [task for task, _, _ in record.tasks]
        table, row = self.locate(max(tasks))
        table.reach(row)
        first, state, kinds, submitted = table.first, table.state, table.kind, table.submitted
        posted = tasks[0] in self.open_posts
        if posted:
            self.run.has_posts = True
            self.open_posts.update(dict.fromkeys(tasks, True))
            tasks = [task for task in tasks if not state[task]]
        for task, _, dependencies in record.tasks:
            row = task - first
            kinds[row], submitted[row] = kind, offset
            state[row] = WAITING if dependencies and self._is_blocked(task, dependencies) else READY
        self.events.add_many(tasks, kind, events.SUBMITTED + POSTED * posted, record.time)
        self.lineages |= record.lineages
        self.run.latest = max(self.run.latest, record.time)

    def _is_blocked(self, task: int, dependencies: tuple[int, ...]) -> bool:
        blockers = [one for one in dependencies if self.state_of(one) < DONE and one not in self._fulfilled]
        for blocker in blockers:
            self._dependents[blocker].append(task)
        if blockers:
            self._blockers[task] = len(blockers)
        return bool(blockers)

    def _unblock(self, finished: int, has_succeeded: bool) -> None:
        for task in self._dependents.pop(finished, ()):
            if has_succeeded and task in self._blockers:
                self._blockers[task] -= 1
                if not self._blockers[task]:
                    del self._blockers[task]
                    table, row = self.locate(task)
                    table.state[row] = max(table.state[row], READY)

    def _on_fulfil(self, record: Fulfil, offset: int) -> None:
        self._fulfilled.add(record.outcome.task)
        self._unblock(record.outcome.task, record.outcome.failure is None)

    def _on_posted(self, record: records.Posted, offset: int) -> None:
        tasks = range(record.first, record.first + len(record.entries))
        self.own.reach(tasks[-1])
        self.own.posted[tasks.start : tasks.stop] = array("q", [offset]) * len(tasks)
        self.open_posts.update(dict.fromkeys(tasks, False))
        if record.key:
            self.requests[record.claims is not None, record.key] = offset
        if record.claims is not None:
            self.claims.update(zip(tasks, record.claims, strict=True))

    def _on_replayed(self, record: records.Replayed, offset: int) -> None:
        if self.is_posted(record.tasks[0]):
            self.carried_over.add(record.name)
            return
        kind = self._kind(record.name, Shape(cores=0), None)
        table, row = self.locate(max(record.tasks))
        table.reach(row)
        for task, outcome in zip(record.tasks, record.outcomes, strict=True):
            row = task - table.first
            table.state[row], table.kind[row], table.outcome[row] = DONE, kind, outcome
            if left := self._leftovers.get(outcome):
                table.printed[row], self.lineages[task] = left
        self.events.add_many(record.tasks, kind, DONE, self.run.latest)

    def _on_started(self, record: records.Started, offset: int) -> None:
        table, row = self.locate(record.task)
        table.state[row], time = RUNNING, record.time or self.run.latest
        name, shape, pool = self.kinds[table.kind[row]]
        ranks = {} if pool else record.ranks or {record.node: shape.ranks or 1}
        self.running[record.task] = Running(record.attempt, record.node, Holding((False, name), shape, ranks, time))
        self.events.add(record.task, table.kind[row], events.STARTED + POSTED * (record.task in self.open_posts), time)
        self.run.latest = max(self.run.latest, time)

    def _on_retried(self, record: records.Retried, offset: int) -> None:
        table, row = self.locate(task := record.outcome.task)
        table.state[row], table.outcome[row] = READY, offset
        self._on_attempt(record.outcome, table.kind[row])
        self.events.add(task, table.kind[row], events.RETRIED + POSTED * (task in self.open_posts), self.run.latest)

    def _on_printed(self, record: records.Printed, offset: int) -> None:
        table, row = self.locate(record.task)
        if row < len(table.printed):
            self.earlier_prints.append(table.printed[row])
            table.printed[row] = len(self.print_offsets)
            self.print_offsets.append(offset)

    def _on_steered(self, record: records.Steered, offset: int) -> None:
        self.run.steered.add((record.kind, record.name))
        self.steered.pop((record.kind, record.name), None)
        if record.fields:
            self.steered[record.kind, record.name] = record

    def _on_sized(self, record: records.ServiceSized, offset: int) -> None:
        self.run.sizes[record.name] = record
        self.room_changes += 1

    def _on_node_lost(self, record: NodeLost, offset: int) -> None:
        self.run.lost[record.node] = record.cause
        self.room_changes += 1

    def _on_run_ended(self, record: records.RunEnded, offset: int) -> None:
        self.run.on_progress(record.progress)
        self.run.ended = record
        self.conclude()

    def _on_run_started(self, record: records.RunStarted, offset: int) -> None:
        self.conclude()
        if record.fresh:
            self._forget()
            self.runs.clear()
            self.events.forgotten = len(self.events)
        self.own.keep_posted()
        self.children = Table(FIRST_CHILD)
        self.lineages = {task: name for task, name in self.lineages.items() if self.is_posted(task)}
        self.open_posts, self.failed_posts = dict.fromkeys(self.open_posts, False), []
        for of_one_run in (self._blockers, self._dependents, self._fulfilled, self.carried_over):
            of_one_run.clear()
        self.events.runs.append(len(self.events))
        self.run, self.run_offset = Usage(len(self.events.runs), record), offset
        self.runs.append(self.run)

    def _kind(self, name: str, shape: Shape, pool: str | None) -> int:
        kind = Kind(hidden(name)[:MOST_NAME_CHARACTERS], shape, pool)
        if (number := self._kind_numbers.setdefault(kind, len(self.kinds))) == len(self.kinds):
            self.kinds.append(kind)
        return number
