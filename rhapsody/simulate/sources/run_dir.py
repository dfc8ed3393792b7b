"""The latest run in a directory, with the tasks that it replayed from earlier ones."""

from pathlib import Path

from rhapsody.journal.history import check_is_run
from rhapsody.journal.log import scan
from rhapsody.messages import records
from rhapsody.messages.power import Rating
from rhapsody.messages.tasks import Outcome, Template
from rhapsody.simulate.sources.recorded import Recorded
from rhapsody.simulate.workload import Sizing, Work, Workload

_REACTION_SECONDS = 0.1
"""What the script does so soon after the end of a task is taken to have waited for that."""


def read_run(path: Path) -> Workload:
    check_is_run(path)
    reader = _Reader()
    for record, offset, _ in scan(path):
        reader.apply(record, offset)
    return reader.conclude()


class _Reader:
    def __init__(self) -> None:
        self._finished: dict[int, Recorded] = {}
        """By the offset of the outcome, which a later run may replay."""
        self._serial = 0
        self._templates: dict[tuple[object, ...], Template] = {}
        self._begin(records.RunStarted(0.0, "", []))

    def _begin(self, started: records.RunStarted) -> None:
        self._started = started
        self._tasks: dict[int, Recorded] = {}
        self._script: list[Recorded | Sizing] = []
        self._replayed: set[int] = set()
        self._progress: records.Progress | None = None
        self._groups: dict[int, int] = {}
        self._unfinished = self._ends = 0
        self._last_step = self._last_end = started.time

    def apply(self, record: records.Record, offset: int) -> None:
        match record:
            case Outcome():
                self._finished[offset] = task = self._tasks[record.task]
                task.add_attempt(record, is_last=True)
                if task.work.origin == "script":
                    self._unfinished -= 1
                    self._ends += task.has_run
                    self._last_end = max(self._last_end, record.end)
            case records.Submitted():
                self._submit(record)
            case records.Retried(outcome):
                self._tasks[outcome.task].add_attempt(outcome, is_last=False)
            case records.Replayed():
                for id_, earlier in zip(record.tasks, record.outcomes, strict=True):
                    self._replay(id_, self._finished[earlier])
            case records.ServiceSized():
                most = record.most if record.is_pool else 0
                pace = self._pace(record.time)
                self._script.append(Sizing(record.name, record.shape, record.least, most, record.priority, *pace))
            case records.Progress():
                self._progress = record
            case records.RunEnded():
                self._progress = record.progress
            case records.RunStarted():
                self._begin(record)

    def conclude(self) -> Workload:
        workload, delay, ended, tasks = Workload(nodes=self._started.nodes), 0.0, 0, 0
        for entry in self._script:
            step = entry if isinstance(entry, Sizing) else entry.work
            # The script's pace stays the same without a task that is left out.
            delay, ended = delay + step.delay if tasks else 0.0, min(max(ended, step.ended), tasks)
            if isinstance(entry, Recorded) and not entry.has_run:
                workload.left_out["did not run to an end"] += 1
                continue
            steps = [entry] if isinstance(entry, Sizing) else list(entry.unfolded(self._next_id))
            step.delay, step.ended = 0.0, 0
            steps[0].delay, steps[0].ended, delay = delay, ended, 0.0
            workload.steps += steps
            tasks += isinstance(entry, Recorded)
        while workload.steps and isinstance(workload.steps[-1], Sizing):
            workload.steps.pop()
        self._add_power(workload)
        return workload

    def _next_id(self) -> int:
        self._serial += 1
        return self._serial

    def _pace(self, time: float) -> tuple[float, int]:
        """The `delay` and `ended` of the script's next step."""
        delay, since_end, self._last_step = max(time - self._last_step, 0.0), time - self._last_end, time
        if since_end < delay and (since_end < _REACTION_SECONDS or not self._unfinished):
            return max(since_end, 0.0), self._ends
        return delay, 0

    def _submit(self, record: records.Submitted) -> None:
        key = record.name, record.shape, record.priority, record.estimate, record.pool
        if key not in self._templates:
            self._templates[key] = template = Template(record.name, "workers", "/", record.shape, pool=record.pool)
            template.priority, template.estimate = record.priority, record.estimate
        parent = self._tasks.get(record.parent)
        pace = (0.0, 0) if parent or record.group in self._groups else self._pace(record.time)
        for id_, _, dependencies in record.tasks:
            after = tuple(self._tasks[other].work.id for other in dependencies if other in self._tasks)
            work, pace = Work(self._next_id(), self._templates[key], 0.0, after, *pace), (0.0, 0)
            work.group = record.group and self._groups.setdefault(record.group, work.id)
            task = self._tasks[id_] = Recorded(work, record.time)
            if parent:
                work.origin = "child"
                parent.children.append(task)
            else:
                self._script.append(task)
                self._unfinished += 1

    def _replay(self, id_: int, task: Recorded) -> None:
        """The journal does not say whose child a replayed task is, so it counts as the script's."""
        self._tasks[id_] = task
        if task.work.id not in self._replayed:
            self._replayed.add(task.work.id)
            task.work.delay, task.work.ended, task.work.origin = 0.0, 0, "script"
            self._script.append(task)
            self._ends += task.has_run

    def _add_power(self, workload: Workload) -> None:
        if not (self._progress and (power := self._progress.power) and workload.nodes):
            return
        workload.idle = Rating(node_watts=power.idle_watts / len(workload.nodes))
        workload.is_measured = True
        if power.estimated:
            workload.notes.append("the watts of the recorded run were estimated")
        if power.joules_by_service:
            of_tasks = sum(task.joules for task in self._tasks.values() if task.work.id not in self._replayed)
            rest = (power.joules - of_tasks) / (self._progress.elapsed or 1) - power.idle_watts
            workload.services_watts = max(rest, 0.0)
