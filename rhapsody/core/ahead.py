"""Keeps runners supplied with quick tasks, so that they do not wait for the controller after each."""

from collections.abc import Iterator
from itertools import groupby, islice

from rhapsody.core.leases import Lease, Leases
from rhapsody.core.ledger import Ledger
from rhapsody.core.queues import Lane
from rhapsody.core.states import TaskState
from rhapsody.core.tasks import Tasks
from rhapsody.messages.tasks import CHAINING_RUNTIMES, Run


class SendAhead:
    def __init__(self, ledger: Ledger, tasks: Tasks, leases: Leases) -> None:
        self._ledger, self._tasks, self._leases = ledger, tasks, leases

    def send(self, opened: dict[Lane, list[Lease]], first: Lane | None) -> Iterator[Run]:
        """A new lease is filled once. Only the lane that is first in line gets more, so all other leases run dry."""
        for lane, leases in opened.items():
            if lane.tasks and lane is not first:
                yield from self._fill(lane, leases)
        if first and first.tasks and (hungry := self._leases.hungry.get((first.shapes[0], first.name))):
            yield from self._fill(first, list(islice(hungry.values(), len(first.tasks))))
        followed = self._tasks.followed
        if self._tasks.waiting and not self._tasks.ready.lanes:
            followed.update(lease.id for leases in opened.values() for lease in leases)
            for lease in filter(None, map(self._leases.by_id.get, sorted(followed))):
                yield from self._follow(lease)
        followed.clear()

    def _fill(self, lane: Lane, leases: list[Lease]) -> Iterator[Run]:
        share = -(len(lane.tasks) // -len(leases))
        for lease in leases:
            limit = min(lease.window, len(lease.tasks) + share)
            while len(lease.tasks) < limit and lane.tasks and self._suits(lease, lane.first):
                yield self._leases.send(lease, self._tasks.ready.take(lane, limit - len(lease.tasks)))

    def _follow(self, lease: Lease) -> Iterator[Run]:
        """A task that waits only for the lease's last, and is the only one to, can get that result from the worker."""
        if lease.template.runtime not in CHAINING_RUNTIMES or 2 * len(lease.tasks) > lease.window:
            return
        follows = last = next(reversed(lease.tasks))
        chain: list[TaskState] = []
        for _ in range(lease.window - len(lease.tasks)):
            dependents = self._tasks.dependents.get(last, ())
            task = self._tasks.unfinished.get(dependents[0]) if len(dependents) == 1 else None
            if task is None or task.blockers > 1 or task.lease or not self._suits(lease, task):
                break
            chain.append(task)
            last = task.submission.task
        for _, alike in groupby(chain, lambda task: id(task.template)):
            yield (run := self._leases.send(lease, list(alike), follows))
            follows = run.attempts[-1].task

    def _suits(self, lease: Lease, task: TaskState) -> bool:
        ours, theirs = lease.template, task.template
        if task.group or task.priority != lease.running.priority or lease.node in self._ledger.claimed:
            return False
        if theirs.estimate and task.unbroken_seconds > self._tasks.seconds_left:
            return False
        return ours is theirs or (
            (ours.name, ours.shape, ours.runtime, ours.env) == (theirs.name, theirs.shape, theirs.runtime, theirs.env)
        )
