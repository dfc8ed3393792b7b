"""The API's server as the controller sees it, and the tasks that it has submitted."""

from collections.abc import Iterator
from math import inf

from rhapsody.core.core import Core
from rhapsody.messages.allocation import GPU_UNITS
from rhapsody.messages.control import Written
from rhapsody.messages.records import Glance
from rhapsody.messages.tasks import Outcome, Submit
from rhapsody.wire.channel import Channel


class Posts:
    def __init__(self) -> None:
        self.server: Channel | None = None
        self.is_leaving = False
        self.unfinished: set[int] = set()
        self._next_id = 1

    def begin_after(self, last_id: int) -> int:
        self._next_id = last_id + 1
        return self._next_id

    def take_ids(self, count: int) -> int:
        self._next_id += count
        return self._next_id - count

    def on_submit(self, submit: Submit) -> None:
        self.unfinished.update(given.task for given in submit.submissions)

    def lasting(self, outcomes: list[Outcome]) -> list[Outcome]:
        """A posted task that the run's end cuts short has no outcome, so that it goes on in the next run."""
        if not self.is_leaving:
            return outcomes
        return [outcome for outcome in outcomes if not (outcome.failure and outcome.task in self.unfinished)]

    def deliver(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Tells the server to read on in the journal, and gives back the outcomes that are not for it."""
        if not self.unfinished:
            return outcomes
        others = list(self._others(outcomes))
        if self.server and len(others) < len(outcomes):
            self.server.send(Written())
        return others

    def _others(self, outcomes: list[Outcome]) -> Iterator[Outcome]:
        for outcome in outcomes:
            if outcome.task in self.unfinished:
                self.unfinished.remove(outcome.task)
            else:
                yield outcome


def glance(core: Core, seconds_left: float, now: float) -> Glance:
    accounts = [account for account in core.ledger.accounts.values() if not account.closed]
    policies: dict[str, object] = {
        "order": core.scheduler.policy,
        "scale": core.extras.policy,
        "watch": core.stalls.policy,
    }
    policies["power"] = core.budget and core.budget.policy
    return Glance(
        core.progress(now),
        sum(sum(account.gpus.values()) for account in accounts) / GPU_UNITS,
        sum(account.memory for account in accounts),
        max(seconds_left, 0.0) if seconds_left < inf else None,
        core.walltime.stop is not None,
        {kind: repr(policy) for kind, policy in policies.items() if policy},
    )
