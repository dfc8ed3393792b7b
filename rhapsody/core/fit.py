"""Refuses what can never run, and looks again when nodes or services change. A quarantine never makes work unfit."""

from collections.abc import Hashable

from rhapsody.core.extras import Extras
from rhapsody.core.leases import Leases
from rhapsody.core.ledger import Demand, Ledger
from rhapsody.core.pools import Pools
from rhapsody.core.quarantine import Quarantine
from rhapsody.core.scheduler import Scheduler
from rhapsody.core.states import TaskState
from rhapsody.core.supervisor import Supervisor
from rhapsody.core.tasks import Tasks
from rhapsody.core.walltime import Walltime
from rhapsody.messages.base import Message
from rhapsody.messages.values import Failure


class Fit:
    def __init__(
        self,
        ledger: Ledger,
        tasks: Tasks,
        leases: Leases,
        scheduler: Scheduler,
        supervisor: Supervisor,
        extras: Extras,
        pools: Pools,
        quarantine: Quarantine | None,
        walltime: Walltime,
    ) -> None:
        self._ledger, self._tasks, self._leases, self._scheduler = ledger, tasks, leases, scheduler
        self._supervisor, self._extras, self._pools, self._quarantine = supervisor, extras, pools, quarantine
        self._walltime = walltime
        self._lost: list[str] = []
        self._is_after_loss = self._is_rough = False
        """A node was lost since the last check, and since the capacity was last worked out in full."""

    def refusal(self, demand: Demand, pool: str | None) -> Failure | None:
        """What ends a job also ends its nodes and pools. The next job has them again, so no task fails for that."""
        refusal = self._refusal(demand, pool)
        return None if refusal and self._walltime.stop and (self._lost or refusal.reason != "unfit") else refusal

    def of_task(self, task: TaskState) -> Failure | None:
        return self.refusal(task.demand, task.template.pool)

    def on_node_lost(self, node: str) -> None:
        """Nodes are lost by the rack, so all that one decision hears of share one `catch_up`."""
        self._lost.append(node)
        self._scheduler.capacity.remove_node(node)
        self._is_after_loss = self._is_rough = True

    def catch_up(self) -> list[Message]:
        """With the changes to nodes and services. If there are any, it looks at every node, replica and task."""
        commands: list[Message] = []
        while self._supervisor.changed:
            commands += self._check_again()
        return commands

    def open_all(self) -> None:
        for node in list(self._ledger.closed):
            self._ledger.set_closed(node, False)
            self._supervisor.changed = True

    def close_distrusted(self) -> list[Message]:
        """Those that the services and the tasks which have yet to start can do without."""
        assert self._quarantine
        self._quarantine.is_due = False
        ledger = self._ledger
        commands: list[Message] = []
        candidates = self._quarantine.left_open()
        waiting = (task for task in self._tasks.unfinished.values() if not (task.is_out or task.template.pool))
        demands = {task.demand for task in waiting if not task.template.shape.avoid} if candidates else set()
        for node in candidates:
            ledger.set_closed(node, True)
            layout = self._supervisor.layout()
            is_last = len(ledger.closed) == len(ledger.accounts)
            if is_last or layout.unfit or not all(layout.capacity.place(*demand) for demand in demands):
                ledger.set_closed(node, False)
                continue
            for lease in list(self._leases.by_node[node].values()):
                commands += self._leases.recall(lease)
            commands += self._check_again()
        return commands

    def _refusal(self, demand: Demand, pool: str | None) -> Failure | None:
        if pool:
            return self._pools.refusal(pool, *demand)
        if len(demand) > 1:
            self._scheduler.capacity.prune_groups(self._demands_of_groups)
        refusal = self._scheduler.capacity.refusal(*demand)
        if refusal and (self._ledger.closed or self._is_rough):
            self.open_all()
            self._scheduler.replan(capacity := self._supervisor.layout().capacity)
            refusal, self._is_rough = capacity.refusal(*demand), False
        if refusal and self._lost:
            refusal.message += f" The run has lost {', '.join(self._lost[:3])}{' and more' * (len(self._lost) > 3)}."
        return refusal or self._leases.steps.refusal(demand)

    def _check_again(self) -> list[Message]:
        if self._ledger.closed and self._supervisor.layout().unfit:
            self.open_all()
        capacity, commands = self._supervisor.replan()
        after_loss, self._is_after_loss, self._is_rough = self._is_after_loss, False, False
        self._scheduler.replan(capacity)
        self._extras.replan()
        for task_id in list(self._quarantine.diverted) if self._quarantine else ():
            task = self._tasks.unfinished.get(task_id)
            if self._quarantine and task and not capacity.place(*task.demand):
                self._quarantine.stop_diverting(task_id)
        queued = [task for task in self._tasks.unfinished.values() if not task.is_out]
        one_of_each = dict(zip(map(_kind, queued), queued, strict=True))
        refusals = {kind: refusal for kind, task in one_of_each.items() if (refusal := self.of_task(task))}
        for task in queued if refusals else ():
            refusal = refusals.get(_kind(task))
            if refusal and task.submission.task in self._tasks.unfinished:
                if after_loss and refusal.reason == "unfit":
                    refusal = Failure("node_lost", f"can no longer run: it {refusal.message}")
                self._tasks.drop(task, refusal)
        return commands

    def _demands_of_groups(self) -> set[Demand]:
        return {task.group.demand for task in self._tasks.unfinished.values() if task.group}


def _kind(task: TaskState) -> Hashable:
    """Tasks of one kind fit alike."""
    return task.group or id(task.template)
