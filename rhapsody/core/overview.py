"""How far the run has come: its tasks by state, the cores that it has held over time, and why the others were free."""

from collections import defaultdict
from typing import TYPE_CHECKING

from rhapsody.core.ledger import Ledger
from rhapsody.core.why import longest_wait
from rhapsody.messages.records import Progress

if TYPE_CHECKING:
    from rhapsody.core.core import Core


class Overview:
    def __init__(self, ledger: Ledger, now: float) -> None:
        self.replayed = 0
        self._ledger = ledger
        self._began = self._now = now
        self._held = self._offered = self._explained = 0.0
        """In core-seconds."""
        self._idle: defaultdict[str, float] = defaultdict(float)
        self._cause = "no_tasks"

    def advance(self, now: float) -> None:
        """To be called before the ledger changes."""
        if seconds := now - self._now:
            ledger, self._now = self._ledger, now
            self._held += seconds * (ledger.cores - ledger.free_cores)
            self._offered += seconds * ledger.cores

    def progress(self, core: "Core", now: float) -> Progress:
        self.advance(now)
        self._explain_idleness(core)
        tasks = core.tasks
        unblocked = len(tasks.unfinished) - tasks.waiting
        running = min(len(core.leases.by_id), unblocked)
        waits = "" if core.walltime.stop else longest_wait(core), core.store_waits.summary(), core.walltime.summary()
        return Progress(
            elapsed=now - self._began,
            tasks={"waiting": tasks.waiting, "ready": unblocked - running, "running": running} | tasks.finished,
            cores=core.ledger.cores,
            cores_held=core.ledger.cores - core.ledger.free_cores,
            core_seconds=self._held,
            core_seconds_offered=self._offered,
            services={name: service.status() for name, service in core.supervisor.services.items()},
            waiting="; ".join(filter(None, waits)),
            replayed=self.replayed,
            quarantined=dict(core.quarantine.distrusted) if core.quarantine else {},
            stragglers=list(core.stalls.stragglers),
            power=core.metering.status(core.budget.allowance.limit if core.budget else None, now),
            idle=dict(self._idle),
        )

    def _explain_idleness(self, core: "Core") -> None:
        """What was idle between two looks goes to the cause that the first has found."""
        if (idle := self._offered - self._held) > self._explained:
            self._idle[self._cause] += idle - self._explained
            self._explained = idle
        self._cause = _cause_of_idleness(core)


def _cause_of_idleness(core: "Core") -> str:
    tasks, ledger = core.tasks, core.ledger
    if core.walltime.stop:
        return "walltime"
    if tasks.ready.lanes:
        if not ledger.free_cores:
            return "dispatch"
        if core.budget and core.budget.holds_back:
            return "power"
        closed_off = sum(len(ledger.accounts[node].cores) for node in ledger.closed if node in ledger.accounts)
        return "quarantine" if closed_off == ledger.free_cores else "no_fit"
    if tasks.held.lanes:
        return "walltime"
    if tasks.waiting:
        return "dependencies"
    return "too_few_tasks" if tasks.unfinished else "no_tasks"
