"""A run's state, as the replay of its journal. Nothing here unpickles."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from msgspec import Struct

from rhapsody.errors import SpecError
from rhapsody.journal import owner
from rhapsody.journal.log import journal_path, read_records, read_tally, scan
from rhapsody.journal.tally import Failed, first_failures
from rhapsody.messages import records
from rhapsody.messages.control import NodeLost
from rhapsody.messages.tasks import Fulfil, Outcome
from rhapsody.messages.values import Failure

UNFINISHED = ("waiting", "ready", "running")
LEFT_OVER = "has not finished, and goes on in the next run that serves this directory"


class TaskHistory(Struct, gc=False):
    id: int
    name: str
    key: bytes
    dependencies: tuple[int, ...]
    state: str = "ready"
    attempts: int = 0
    node: str = ""
    failure: Failure | None = None
    replayed: int = 0
    """The offset of its outcome, if an earlier run finished it."""
    not_replayed: str = ""
    joules: float | None = None
    """Of the attempts that have ended."""
    stops: int = 0
    """How often it gave way, or was resized."""
    is_earlier: bool = False
    """It was posted in an earlier run, and this one has not counted it."""

    def charge(self, outcome: Outcome) -> None:
        if outcome.usage and outcome.usage.joules is not None:
            self.joules = (self.joules or 0.0) + outcome.usage.joules


@dataclass
class Counts:
    by_name: dict[str, Counter[str]]
    replayed: int
    failures: list[Failed]
    joules_by_name: dict[str, float]


@dataclass
class History:
    """The latest run in a directory."""

    started: records.RunStarted
    live: bool
    resumes: bool = False
    """Earlier runs have left tasks that it might replay."""
    tasks: dict[int, TaskHistory] = field(default_factory=dict)
    printed: list[records.Printed] = field(default_factory=list)
    lost: list[NodeLost] = field(default_factory=list)
    progress: records.Progress | None = None
    ended: records.RunEnded | None = None
    fulfilled: set[int] = field(default_factory=set)
    posted: set[int] = field(default_factory=set)
    epoch: float = 0.0
    """When the latest run that was told to start afresh began."""

    @property
    def state(self) -> str:
        if self.ended:
            return "out of time" if self.ended.out_of_time else "aborted" if self.ended.cause else "finished"
        return "running" if self.live else "killed"

    @property
    def services(self) -> dict[str, records.ServiceStatus]:
        return self.progress.services if self.progress else {}

    def counts(self) -> Counts:
        by_name: defaultdict[str, Counter[str]] = defaultdict(Counter)
        joules: defaultdict[str, float] = defaultdict(float)
        tasks = [task for task in self.tasks.values() if not task.is_earlier]
        for task in tasks:
            by_name[task.name][task.state] += 1
            if task.joules is not None and not task.replayed:
                joules[task.name] += task.joules
        failed = [(task.id, task.name, task.failure) for task in tasks if task.failure and task.state == "failed"]
        return Counts(by_name, sum(task.replayed > 0 for task in tasks), first_failures(failed), joules)

    def is_left_over(self, task: TaskHistory) -> bool:
        """It was posted, and waits for a run that takes it up."""
        return task.state in UNFINISHED and (task.is_earlier or self.state != "running")

    def find(self, id_or_name: str) -> list[TaskHistory]:
        if id_or_name.isdecimal() and int(id_or_name) in self.tasks:
            return [self.tasks[int(id_or_name)]]
        return [task for task in self.tasks.values() if task.name == id_or_name]

    def apply(self, record: records.Record) -> None:
        match record:
            case Outcome(task=task_id, failure=failure):
                task = self.tasks[task_id]
                task.state = "done" if not failure else "cancelled" if failure.reason == "cancelled" else "failed"
                task.attempts, task.node = record.attempt or task.attempts, record.node or task.node
                task.failure = failure
                task.charge(record)
            case records.Submitted():
                for task_id, key, dependencies in record.tasks:
                    self.tasks[task_id] = TaskHistory(task_id, record.name, key, dependencies)
                for task_id, reason in record.reasons.items():
                    self.tasks[task_id].not_replayed = reason
            case records.Posted():
                self.posted.update(range(record.first, record.first + len(record.entries)))
            case records.Replayed(tasks=[first, *_]) if first in self.posted:
                for task_id, offset in zip(record.tasks, record.outcomes, strict=True):
                    self.tasks[task_id].replayed, self.tasks[task_id].is_earlier = offset, False
            case records.Replayed():
                for task_id, offset in zip(record.tasks, record.outcomes, strict=True):
                    self.tasks[task_id] = TaskHistory(task_id, record.name, b"", (), "done", replayed=offset)
            case records.Started():
                task = self.tasks[record.task]
                task.state, task.attempts, task.node = "running", record.attempt, record.node
            case records.Retried(outcome):
                task = self.tasks[outcome.task]
                task.state, task.attempts = "ready", outcome.attempt
                task.stops += bool(outcome.failure and outcome.failure.reason == "preempted")
                task.charge(outcome)
            case records.Printed():
                self.printed.append(record)
            case Fulfil(outcome):
                self.fulfilled.add(outcome.task)
            case NodeLost():
                self.lost.append(record)
            case records.Progress():
                self.progress = record
            case records.RunEnded():
                self.ended, self.progress = record, record.progress

    def followed_by(self, started: records.RunStarted) -> "History":
        """Posted tasks outlast their run."""
        after = History(started, self.live, epoch=started.time if started.fresh else self.epoch)
        if not started.fresh:
            after.resumes, after.posted = bool(self.resumes or self.tasks), self.posted
            after.tasks = {task.id: task for task in self.tasks.values() if task.id in self.posted}
            after.printed = [record for record in self.printed if record.task in self.posted]
            for task in after.tasks.values():
                task.is_earlier = True
        return after

    def _unfinished(self) -> Iterator[TaskHistory]:
        return (task for task in self.tasks.values() if task.state in ("ready", "running"))

    def _is_done(self, task_id: int) -> bool:
        return self.tasks[task_id].state == "done" if task_id in self.tasks else task_id in self.fulfilled

    def conclude(self) -> None:
        for task in self._unfinished():
            if self.state != "running" or task.is_earlier:
                task.state = "waiting" if task.id in self.posted else "cancelled"
            elif not all(map(self._is_done, task.dependencies)):
                task.state = "waiting"


def read_history(run_dir: Path) -> History:
    check_is_run(run_dir)
    # Asked first, so that a run that ends while we read is not taken for a killed one.
    live = owner.live_owner(run_dir) is not None
    history: History | None = None
    for record in read_records(run_dir):
        if isinstance(record, records.RunStarted):
            history = history.followed_by(record) if history else History(record, live)
        elif history:
            history.apply(record)
    if history is None:
        history = History(records.RunStarted(journal_path(run_dir).stat().st_mtime, "", []), live)
    history.conclude()
    return history


def read_counts(run_dir: Path) -> tuple[History, Counts]:
    """The history may lack its tasks: a run that has ended has left their counts."""
    check_is_run(run_dir)
    if tally := read_tally(run_dir):
        history = History(tally.started, False, lost=tally.lost, progress=tally.ended.progress, ended=tally.ended)
        by_name = {name: Counter(states) for name, states in tally.by_name.items()}
        return history, Counts(by_name, tally.ended.progress.replayed, tally.failures, tally.joules_by_name)
    history = read_history(run_dir)
    return history, history.counts()


def read_earlier(run_dir: Path, offsets: set[int]) -> dict[int, tuple[Outcome, list[records.Printed]]]:
    """The outcomes at these offsets, and what their tasks printed."""
    found = {}
    printed: defaultdict[int, list[records.Printed]] = defaultdict(list)
    for record, offset, _ in scan(run_dir):
        if isinstance(record, records.RunStarted):
            printed = defaultdict(list)
        elif isinstance(record, records.Printed):
            printed[record.task].append(record)
        elif offset in offsets and isinstance(record, Outcome):
            found[offset] = record, printed[record.task]
    return found


def check_is_run(run_dir: Path) -> None:
    if not journal_path(run_dir).is_file():
        raise SpecError(
            f"{run_dir} is not a run directory: {'it has no journal' if run_dir.exists() else 'it does not exist'}"
        )
