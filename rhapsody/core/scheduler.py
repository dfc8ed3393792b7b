"""Leases grants to runners, and keeps them supplied with attempts."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from itertools import count

from rhapsody.core.capacity import Capacity
from rhapsody.core.ledger import Ledger
from rhapsody.core.tasks import Tasks, TaskState
from rhapsody.messages.allocation import Grant, Placement, Shape
from rhapsody.messages.plugins import Admit, SchedulingPolicy
from rhapsody.messages.tasks import Attempt, Recall, Run, Template

AHEAD_SECONDS = 0.01
"""How much work a lease holds, by what its tasks have been seen to take."""
MOST_AHEAD = 512


@dataclass(slots=True)
class Lease:
    id: int
    grant: Grant
    template: Template
    since: float
    """When its first task, the running one, came to the front."""
    tasks: dict[int, TaskState] = field(default_factory=dict)
    sealed: bool = False
    """It gets no more tasks."""
    announced: tuple[int, int] | None = None
    """The last task and attempt that the journal has as started."""

    @property
    def node(self) -> str:
        return self.grant[0].node

    @property
    def running(self) -> TaskState:
        return next(iter(self.tasks.values()))


class Scheduler:
    def __init__(self, ledger: Ledger, capacity: Capacity, tasks: Tasks, policy: SchedulingPolicy) -> None:
        self.capacity = capacity
        self.leases: dict[int, Lease] = {}
        self.durations: dict[str, float] = {}
        self.reserved_for: Shape | None = None
        self._ledger = ledger
        self._tasks = tasks
        self._policy = policy
        self._hungry: dict[Shape, dict[int, Lease]] = {}
        self._ids = count(1)

    def oldest(self, excluding: Collection[Shape]) -> Shape | None:
        return self._tasks.oldest(excluding)

    def place(self, shape: Shape) -> Placement | None:
        return self._ledger.place(shape)

    def place_eventually(self, shape: Shape) -> Placement:
        placement = self.capacity.place(shape)
        assert placement, "what can never fit is refused before it is queued"
        return placement

    def schedule(self, now: float) -> Iterator[Run]:
        self.reserved_for = None
        for_replicas = set(self._ledger.reserved)
        for decision in self._policy.decide(self):
            if isinstance(decision, Admit):
                yield self._open(decision, now)
            else:
                self.reserved_for = self.reserved_for or decision.shape
                self._ledger.reserve(decision.shape, decision.placement)
        for shape in self._hungry.keys() & self._tasks.queues.keys():
            yield from self._send_ahead(shape, for_replicas if shape == self.reserved_for else self._yielding(shape))

    def recall(self, lease: Lease) -> Iterator[Recall]:
        if not lease.sealed:
            lease.sealed = True
            self.update(lease)
            yield Recall(lease.node, lease.id)

    def learn(self, name: str, seconds: float) -> None:
        """Quick to believe a longer duration, since that is the safe side."""
        self.durations[name] = max(seconds, (self.durations.get(name, seconds) + seconds) / 2)

    def update(self, lease: Lease) -> None:
        """To be called when tasks have joined or left a lease, or it was sealed."""
        shape = lease.template.shape
        if lease.tasks and not lease.sealed and 2 * len(lease.tasks) <= self._window(lease):
            self._hungry.setdefault(shape, {})[lease.id] = lease
        elif lease.id in self._hungry.get(shape, ()):
            del self._hungry[shape][lease.id]
            if not self._hungry[shape]:
                del self._hungry[shape]
        if not lease.tasks:
            del self.leases[lease.id]
            self._ledger.release(shape, lease.grant)

    def _open(self, admit: Admit, now: float) -> Run:
        grant = self._ledger.grant(admit.shape, admit.placement)
        lease = Lease(next(self._ids), grant, self._tasks.first(admit.shape).template, now)
        self.leases[lease.id] = lease
        run = self._send(lease, 1)
        self.update(lease)
        return run

    def _yielding(self, shape: Shape) -> Collection[str]:
        """The nodes on which this shape's leases must run dry, so that older tasks get their turn."""
        if self.reserved_for and self.oldest([self.reserved_for]) == shape:
            return self._ledger.reserved_against(shape)
        return self._ledger.reserved

    def _send_ahead(self, shape: Shape, avoided: Collection[str]) -> Iterator[Run]:
        share = -(len(self._tasks.queues[shape]) // -len(self._hungry[shape]))
        for lease in list(self._hungry[shape].values()):
            if lease.node in avoided:
                continue
            limit = min(self._window(lease), len(lease.tasks) + share)
            while len(lease.tasks) < limit and self._next_task_suits(lease):
                yield self._send(lease, limit - len(lease.tasks))
            self.update(lease)
            if shape not in self._tasks.queues:
                return

    def _next_task_suits(self, lease: Lease) -> bool:
        ours = lease.template
        if ours.shape not in self._tasks.queues:
            return False
        theirs = self._tasks.first(ours.shape).template
        return (theirs.name, theirs.runtime, theirs.env) == (ours.name, ours.runtime, ours.env)

    def _window(self, lease: Lease) -> int:
        duration = self.durations.get(lease.template.name)
        if duration is None or lease.template.shape.ranks:
            return 1
        return max(1, int(AHEAD_SECONDS / max(duration, AHEAD_SECONDS / MOST_AHEAD)))

    def _send(self, lease: Lease, most: int) -> Run:
        tasks = self._tasks.take(lease.template.shape, most)
        attempts = []
        for task in tasks:
            task.lease = lease.id
            task.attempts += 1
            given = task.submission
            lease.tasks[given.task] = task
            attempts.append(Attempt(given.task, task.attempts, given.arguments, given.needs, given.sandbox))
        return Run(lease.id, lease.grant, tasks[0].template, attempts)
