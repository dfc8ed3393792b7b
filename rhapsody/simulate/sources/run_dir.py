"""The latest run in a directory, with the tasks that it replayed from earlier ones."""

from collections import defaultdict
from pathlib import Path

from rhapsody.journal.history import check_is_run
from rhapsody.journal.log import scan
from rhapsody.messages import records
from rhapsody.messages.power import Rating
from rhapsody.messages.tasks import FIRST_CHILD, Outcome, Template
from rhapsody.simulate.sources.services import resting_service
from rhapsody.simulate.workload import Work, Workload

_REACTION_SECONDS = 0.1
"""A submit that follows the end of a task so closely is taken to have waited for it."""


def read_run(path: Path) -> Workload:
    check_is_run(path)
    reader = _Reader()
    for record, offset, _ in scan(path):
        reader.apply(record, offset)
    return reader.conclude()


class _Reader:
    def __init__(self) -> None:
        self._finished: dict[int, Work] = {}
        """By the offset of the outcome, which a later run may replay."""
        self._ran: set[int] = set()
        self._serial, self._last_end = 0, 0.0
        self._templates: dict[tuple[object, ...], Template] = {}
        self._begin(records.RunStarted(0.0, "", []))

    def apply(self, record: records.Record, offset: int) -> None:
        match record:
            case Outcome():
                self._finished[offset] = work = self._add_attempt(record)
                self._unfinished -= 1
                self._ends += work.id in self._ran
                self._last_end = max(self._last_end, record.end)
            case records.Submitted():
                self._submit(record)
            case records.Retried(outcome):
                self._add_attempt(outcome)
            case records.Replayed():
                for task, earlier in zip(record.tasks, record.outcomes, strict=True):
                    work = self._works[task] = self._finished[earlier]
                    work.delay, work.ended = 0.0, 0
                    self._ends += 1
            case records.Progress():
                self._note(record)
            case records.RunEnded():
                self._note(record.progress)
            case records.RunStarted():
                self._begin(record)

    def conclude(self) -> Workload:
        workload, carried = Workload(nodes=self._started.nodes), Work(0, Template("", "", ""), 0.0)
        finished = {work.id for work in self._finished.values()} & self._ran
        for work in {work.id: work for work in self._works.values()}.values():
            # The script's pace stays the same without it.
            work.delay, work.ended = work.delay + carried.delay, max(work.ended, carried.ended)
            if work.id in finished:
                work.ended, carried.delay, carried.ended = min(work.ended, len(workload.works)), 0.0, 0
                workload.works.append(work)
            else:
                workload.left_out["they did not run to an end"] += 1
                carried.delay, carried.ended = work.delay, work.ended
        if workload.works:
            workload.works[0].delay = 0.0
        if children := sum(task >= FIRST_CHILD for task in self._works):
            workload.notes.append(f"the parents of the {children:,} child tasks keep their cores while they wait")
        workload.services = [
            resting_service(name, status.shape, status.wanted) for name, status in self._services.items()
        ]
        self._add_power(workload)
        return workload

    def _begin(self, started: records.RunStarted) -> None:
        self._started = started
        self._works: dict[int, Work] = {}
        self._services: dict[str, records.ServiceStatus] = {}
        self._progress: records.Progress | None = None
        self._groups: defaultdict[int, int] = defaultdict(lambda: self._serial)
        self._unfinished = self._ends = 0
        self._last_submit = self._last_end = started.time
        self._joules_of_tasks = 0.0

    def _submit(self, record: records.Submitted) -> None:
        key = record.name, record.shape, record.priority, record.estimate, record.pool
        if key not in self._templates:
            self._templates[key] = template = Template(record.name, "workers", "/", record.shape, pool=record.pool)
            template.priority, template.estimate = record.priority, record.estimate
        delay, ended, since_end = record.time - self._last_submit, 0, record.time - self._last_end
        if since_end < delay and (since_end < _REACTION_SECONDS or not self._unfinished):
            delay, ended = since_end, self._ends
        if record.group in self._groups:
            delay, ended = 0.0, 0
        for task, _, dependencies in record.tasks:
            self._serial += 1
            after = tuple(self._works[other].id for other in dependencies if other in self._works)
            work = self._works[task] = Work(self._serial, self._templates[key], 0.0, after, max(delay, 0.0), ended)
            work.group, delay = record.group and self._groups[record.group], 0.0
        self._unfinished += len(record.tasks)
        self._last_submit = record.time

    def _add_attempt(self, outcome: Outcome) -> Work:
        """A task takes as long as all of its attempts did."""
        work, usage = self._works[outcome.task], outcome.usage
        if not outcome.attempt or not outcome.end:
            return work
        self._ran.add(work.id)
        least = work.template.shape.ranks or 1
        seconds, ranks = (
            outcome.end - outcome.start - (usage.paused if usage else 0.0),
            (usage and usage.ranks) or least,
        )
        more = max(seconds, 0.0) * ranks / least
        if usage and usage.joules is not None and more:
            work.watts = ((work.watts or 0.0) * work.seconds + usage.watts / ranks * more) / (work.seconds + more)
            self._joules_of_tasks += usage.watts * seconds
        work.seconds += more
        work.can_stop |= bool(outcome.failure and outcome.failure.reason == "preempted")
        return work

    def _note(self, progress: records.Progress) -> None:
        """A service is kept at the fewest replicas that it was to have, and a pool at the most."""
        self._progress = progress
        for name, status in progress.services.items():
            known, is_pool = self._services.get(name), any(key[-1] == name for key in self._templates)
            if status.wanted and (not known or (status.wanted > known.wanted) == is_pool):
                self._services[name] = status

    def _add_power(self, workload: Workload) -> None:
        if not (self._progress and (power := self._progress.power) and workload.nodes):
            return
        workload.idle = Rating(node_watts=power.idle_watts / len(workload.nodes))
        workload.is_measured = True
        if power.estimated:
            workload.notes.append("the watts of the recorded run were estimated")
        if workload.services:
            rest = (power.joules - self._joules_of_tasks) / (self._progress.elapsed or 1) - power.idle_watts
            workload.services_watts = max(rest, 0.0)
