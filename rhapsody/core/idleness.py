"""Why cores are free, summed over time."""

from collections import defaultdict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rhapsody.core.core import Core


class Idleness:
    """It looks now and then. What was idle between two looks goes to the cause that the first has found."""

    def __init__(self) -> None:
        self._by_cause: defaultdict[str, float] = defaultdict(float)
        self._cause, self._counted = "no_tasks", 0.0

    def look(self, core: "Core", idle_so_far: float) -> dict[str, float]:
        if idle_so_far > self._counted:
            self._by_cause[self._cause] += idle_so_far - self._counted
            self._counted = idle_so_far
        self._cause = _cause(core)
        return dict(self._by_cause)


def _cause(core: "Core") -> str:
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
