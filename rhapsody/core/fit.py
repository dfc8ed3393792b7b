"""Refuses what can never run, and looks again when nodes or services change. A quarantine never makes work unfit."""

from rhapsody.core.extras import Extras
from rhapsody.core.leases import Leases
from rhapsody.core.ledger import Demand, Ledger
from rhapsody.core.pools import Pools
from rhapsody.core.quarantine import Quarantine
from rhapsody.core.scheduler import Scheduler
from rhapsody.core.services import Layout
from rhapsody.core.states import TaskState
from rhapsody.core.supervisor import Supervisor
from rhapsody.core.tasks import Tasks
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
    ) -> None:
        self._ledger, self._tasks, self._leases, self._scheduler = ledger, tasks, leases, scheduler
        self._supervisor, self._extras, self._pools, self._quarantine = supervisor, extras, pools, quarantine
        self._lost: list[str] = []

    def refusal(self, demand: Demand, pool: str | None) -> Failure | None:
        if pool:
            return self._pools.refusal(pool, *demand)
        refusal = self._scheduler.capacity.refusal(*demand)
        if refusal and self._ledger.closed:
            self.open_all()
            layout = self._layout()
            self._scheduler.replan(layout.capacity)
            refusal = layout.capacity.refusal(*demand)
        if refusal and self._lost:
            refusal.message += f" The run has lost {', '.join(self._lost[:3])}{' and more' * (len(self._lost) > 3)}."
        return refusal or self._leases.steps.refusal(demand)

    def of_task(self, task: TaskState) -> Failure | None:
        return self.refusal(task.demand, task.template.pool)

    def on_node_lost(self, node: str) -> list[Message]:
        self._lost.append(node)
        return self.check_again(after_loss=True)

    def check_again(self, after_loss: bool = False) -> list[Message]:
        if self._ledger.closed and self._layout().unfit:
            self.open_all()
        capacity, commands = self._supervisor.replan()
        self._scheduler.replan(capacity)
        self._extras.replan()
        for task_id in list(self._quarantine.steered) if self._quarantine else ():
            task = self._tasks.unfinished.get(task_id)
            if self._quarantine and task and not capacity.place(*task.demand):
                self._quarantine.stop_steering(task_id)
        for task in list(self._tasks.unfinished.values()):
            refusal = None if task.is_out else self.of_task(task)
            if refusal and task.submission.task in self._tasks.unfinished:
                if after_loss and refusal.reason == "unfit":
                    refusal = Failure("node_lost", f"can no longer run: it {refusal.message}")
                self._tasks.drop(task, refusal)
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
        candidates = [node for node in self._quarantine.distrusted if node in ledger.accounts.keys() - ledger.closed]
        waiting = (task for task in self._tasks.unfinished.values() if not (task.is_out or task.template.pool))
        demands = {task.demand for task in waiting if not task.template.shape.avoid} if candidates else set()
        for node in candidates:
            ledger.set_closed(node, True)
            layout = self._layout()
            is_last = len(ledger.closed) == len(ledger.accounts)
            if is_last or layout.unfit or not all(layout.capacity.place(*demand) for demand in demands):
                ledger.set_closed(node, False)
                continue
            for lease in list(self._leases.by_node[node].values()):
                commands += self._leases.recall(lease)
            commands += self.check_again()
        return commands

    def _layout(self) -> Layout:
        return Layout(self._ledger, self._supervisor.services.values())
