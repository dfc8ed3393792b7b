"""A site's cap on Slurm steps. Each running task that has ranks counts as one."""

from typing import TYPE_CHECKING

from rhapsody.core.ledger import Demand
from rhapsody.messages.values import Failure
from rhapsody.specs.units import count

if TYPE_CHECKING:
    from rhapsody.core.leases import Lease


class Steps:
    def __init__(self, most: int | None) -> None:
        self.most = most
        self.holders: dict[int, Lease] = {}

    def allow(self, demand: Demand) -> bool:
        return self.most is None or len(self.holders) + _needed(demand) <= self.most

    def await_a_parent(self, demand: Demand) -> bool:
        """Too many are held by tasks that wait for their children."""
        if self.most is None or self.allow(demand):
            return False
        return sum(lease.lending for lease in self.holders.values()) + _needed(demand) > self.most

    def refusal(self, demand: Demand) -> Failure | None:
        if self.most is None or _needed(demand) <= self.most:
            return None
        return Failure(
            "unfit", f"asks, with the other tasks, for {_needed(demand)} Slurm steps at once, but {self.describe()}."
        )

    def describe(self) -> str:
        return f"the site's max_steps leaves {count(self.most or 0, 'step')} for tasks with ranks"


def _needed(demand: Demand) -> int:
    return sum(bool(shape.ranks) for shape in demand)
