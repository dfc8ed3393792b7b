"""Grants that runners hold, and the attempts that each has been sent."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from math import inf
from typing import TYPE_CHECKING, Literal

from msgspec import Struct
from msgspec.structs import replace

from rhapsody.core.habits import Habit, Habits
from rhapsody.core.ledger import Holding, Ledger
from rhapsody.core.services import Replica
from rhapsody.core.states import TaskState
from rhapsody.core.steps import Steps
from rhapsody.messages.allocation import GPU_UNITS, Grant, Shape, Slot
from rhapsody.messages.tasks import Attempt, Interrupt, Recall, Run, Template

if TYPE_CHECKING:
    from rhapsody.core.power.account import Holder, PowerAccount

AHEAD_SECONDS = 0.02
"""How much work a lease holds, by what its tasks have been seen to take."""
MOST_AHEAD = 512


class Asked(Struct):
    """A task has been told to stop, so that it can go on later or at another size."""

    task: int
    purpose: str
    """Completes "it stopped"."""
    priority: float
    """Of whom it makes room for."""
    since: float
    deadline: float
    is_killed: bool = False


@dataclass(slots=True, eq=False)
class Lease:
    id: int
    template: Template
    """Its shape has as many ranks as the grant."""
    habit: Habit
    grant: Grant
    held: Grant
    """What it has in the ledger: without the cores that it has lent, and nothing in a pool."""
    replica: Replica | None
    """The pool's replica that it runs in."""
    since: float
    """When its first task, the running one, came to the front."""
    share: float = 0.0
    """Of the allocation's cores or GPUs, whichever is more."""
    tasks: dict[int, TaskState] = field(default_factory=dict)
    sealed: bool = False
    """It gets no more tasks."""
    guest_round: int = 0
    """In which round it borrowed what is reserved, if it did."""
    lending: bool = False
    """A rank of it waits for child tasks."""
    resting: bool = False
    """All of its ranks do."""
    announced: tuple[int, int] | None = None
    """The last task and attempt that the journal has as started."""
    holder: "Holder | None" = None
    asked: Asked | None = None
    paused_since: float | None = None
    paused_for: float = 0.0
    """Since its last outcome. `since` is put off by as much."""
    interrupted: tuple[int, int] | None = None
    """The last task and attempt that its nodes were sent an `Interrupt` for."""

    @property
    def is_paused(self) -> bool:
        return self.paused_since is not None

    @property
    def is_excused(self) -> bool:
        """From showing progress: it is paused, or saves within a time limit of its own."""
        return self.is_paused or bool(self.asked and self.asked.deadline < inf)

    def worked(self, now: float) -> float:
        """For how long its first task has run."""
        return (now if self.paused_since is None else max(self.paused_since, self.since)) - self.since

    @property
    def holding(self) -> Holding:
        return self.template.shape, self.held

    @property
    def node(self) -> str:
        return self.grant[0].node

    @property
    def running(self) -> TaskState:
        return next(iter(self.tasks.values()))

    @property
    def lends_only_part(self) -> bool:
        """It may hold something even while it lends cores."""
        shape = self.template.shape
        return bool(shape.gpu_units or shape.memory or shape.ranks > 1)

    @property
    def waits_and_holds(self) -> bool:
        return self.lending and self.lends_only_part

    @property
    def window(self) -> int:
        """How many tasks it may hold."""
        pace = self.habit.pace
        if pace is None or self.sealed:
            return 1
        return max(1, int(AHEAD_SECONDS / max(pace, AHEAD_SECONDS / MOST_AHEAD)))

    def expected_end(self, now: float) -> float:
        """An overdue task is expected to use up its estimate, and after that to go on as long as it is overdue."""
        estimate = self.running.template.estimate
        since = self.since if self.paused_since is None else now - self.worked(now)
        due = since + (self.habit.expected(estimate) or 0.0)
        if now <= due:
            return due
        if estimate is not None and now <= since + estimate:
            return since + estimate
        return now + (now - due)


class Leases:
    def __init__(self, ledger: Ledger, most_steps: int | None = None) -> None:
        self.by_id: dict[int, Lease] = {}
        self.by_node: defaultdict[str, dict[int, Lease]] = defaultdict(dict)
        self.hungry: dict[tuple[Shape, str], dict[int, Lease]] = {}
        """Those that are at most half full, by shape and name."""
        self.changed: dict[int, Lease] = {}
        """Those that the next tick must look at."""
        self.emptied: Lease | None = None
        """That of the last task, if it was quick, no other was left, and nothing has happened since."""
        self.paused: dict[int, Lease] = {}
        self.savers: dict[int, Lease] = {}
        """Those whose tasks may be able to stop and go on."""
        self.asked: dict[int, Lease] = {}
        self.awaited: dict[int, Lease] = {}
        """The reservation counts on what they hold."""
        self.farewells: list[Interrupt] = []
        """For the core to send: they tell the nodes of a closed lease to forget how it was interrupted."""
        self.power: PowerAccount | None = None
        self.habits = Habits()
        self.steps = Steps(most_steps)
        self._ledger = ledger
        self._ids = count(1)

    def open(self, task: TaskState, grant: Grant, now: float, replica: Replica | None = None) -> Lease:
        template, shape = task.template, task.template.shape
        if is_elastic := bool(shape.most_ranks):
            template = replace(template, shape=(shape := replace(shape, ranks=len(grant))))
        held = () if replica else grant
        lease = Lease(next(self._ids), template, self.habits.of(template.name), grant, held, replica, now)
        lease.sealed = bool(
            replica or task.group or is_elastic or shape.avoid or (shape.ranks and not _is_local_gang(lease))
        )
        lease.share = len(held) * max(shape.cores / self._ledger.cores, self._gpu_share(shape))
        lease.habit.hold(lease.share, now)
        self.by_id[lease.id] = lease
        if shape.ranks:
            self.steps.holders[lease.id] = lease
        for slot in grant:
            self.by_node[slot.node][lease.id] = lease
        if task.restart_grace is not None:
            self.savers[lease.id] = lease
        if replica:
            replica.leases[lease.id] = lease
            replica.service.update(replica)
        if self.power:
            self.meter(lease, now, task)
        return lease

    def meter(self, lease: Lease, now: float, first: TaskState | None = None) -> None:
        """What a task draws in a pool is the pool's."""
        if self.power and not lease.replica:
            priority = (first or lease.running).priority
            lease.holder = self.power.open(lease.habit.draw, priority, lease.template.shape, lease.grant, now)
            if lease.resting:
                self._tell_power(lease, now)

    def set_resting(self, lease: Lease, resting: bool, now: float) -> None:
        lease.resting = resting
        self._tell_power(lease, now)

    def pause(self, lease: Lease, now: float) -> Iterator[Recall | Interrupt]:
        yield from self.recall(lease)
        lease.paused_since, self.paused[lease.id] = now, lease
        self._tell_power(lease, now)
        yield from self.interrupt(lease, "pause")

    def resume(self, lease: Lease, now: float) -> Iterator[Interrupt]:
        if lease.paused_since is None:
            return
        lease.paused_for += (seconds := now - lease.paused_since)
        if lease.asked:
            lease.asked.since, lease.asked.deadline = lease.asked.since + seconds, lease.asked.deadline + seconds
        lease.since, lease.paused_since = now - lease.worked(now), None
        del self.paused[lease.id]
        self._tell_power(lease, now)
        yield from self.interrupt(lease, "resume")

    def interrupt(self, lease: Lease, order: Literal["pause", "resume", "stop", "forget"]) -> list[Interrupt]:
        if lease.tasks:
            lease.interrupted = lease.running.submission.task, lease.running.attempts
        assert lease.interrupted
        nodes = dict.fromkeys(slot.node for slot in lease.grant if slot.node in self._ledger.accounts)
        return [Interrupt(node, lease.id, *lease.interrupted, order) for node in nodes]

    def send(self, lease: Lease, tasks: list[TaskState], follows: int = 0) -> Run:
        """The tasks share a template. With `follows` they are a chain, of which the first waits for that task."""
        attempts = []
        for task in tasks:
            task.lease = lease.id
            task.attempts += 1
            given = task.submission
            lease.tasks[given.task] = task
            attempts.append(
                Attempt(
                    given.task,
                    task.attempts,
                    given.arguments,
                    given.needs,
                    given.sandbox,
                    given.key,
                    given.lineage,
                    follows,
                )
            )
            follows = follows and given.task
        self.update(lease)
        template = lease.template if lease.template.shape.most_ranks else tasks[0].template
        return Run(lease.id, lease.grant, template, attempts, lease.replica.id if lease.replica else 0)

    def of_attempt(self, task: TaskState | None, attempt: int) -> Lease | None:
        """None once that attempt is over."""
        return self.by_id.get(task.lease) if task and task.attempts == attempt else None

    def recall(self, lease: Lease) -> Iterator[Recall]:
        if not lease.sealed:
            lease.sealed = True
            self.update(lease)
            yield Recall(lease.node, lease.id)

    def update(self, lease: Lease) -> None:
        """To be called when tasks have joined or left a lease."""
        self.changed[lease.id] = lease
        key = (lease.template.shape, lease.template.name)
        if 0 < 2 * len(lease.tasks) <= lease.window:
            self.hungry.setdefault(key, {})[lease.id] = lease
        elif lease.id in self.hungry.get(key, ()):
            del self.hungry[key][lease.id]
            if not self.hungry[key]:
                del self.hungry[key]

    def close(self, lease: Lease, now: float) -> None:
        self.update(lease)
        del self.by_id[lease.id], self.changed[lease.id]
        self.steps.holders.pop(lease.id, None)
        for slot in lease.grant:
            self.by_node[slot.node].pop(lease.id, None)
        lease.habit.hold(-lease.share, now)
        if self.savers:
            self.savers.pop(lease.id, None)
        if lease.interrupted:
            self.paused.pop(lease.id, None)
            self.asked.pop(lease.id, None)
            self.farewells += self.interrupt(lease, "forget")
        if self.power and lease.holder:
            self.power.close(lease.holder, now)
        if replica := lease.replica:
            del replica.leases[lease.id]
            replica.service.update(replica)
        self._ledger.release(lease.template.shape, lease.held)
        if lease.id in self.awaited:
            del self.awaited[lease.id]
            self._ledger.expect(lease.template.shape, lease.held, -1)
        lease.held = ()

    def exchange(self, lease: Lease, rank: int, slot: Slot) -> None:
        """Changes what one rank has in the ledger."""
        ledger, shape, old = self._ledger, lease.template.shape, lease.held[rank]
        ledger.release(shape, (old,))
        ledger.take(shape, (slot,))
        if lease.id in self.awaited:
            ledger.expect(shape, (old,), -1)
            ledger.expect(shape, (slot,))
        lease.held = (*lease.held[:rank], slot, *lease.held[rank + 1 :])

    def _tell_power(self, lease: Lease, now: float) -> None:
        if self.power and lease.holder:
            self.power.set_at_work(lease.holder, not (lease.resting or lease.is_paused), now)

    def _gpu_share(self, shape: Shape) -> float:
        return shape.gpu_units and shape.gpu_units / GPU_UNITS / self._ledger.gpus


def _is_local_gang(lease: Lease) -> bool:
    """Between nodes, a rank's output could overtake another's outcome, and be taken for the wrong task's."""
    return lease.template.runtime == "mpi" and all(slot.node == lease.node for slot in lease.grant)
