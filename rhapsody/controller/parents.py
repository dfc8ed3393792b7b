"""The links of tasks that submit children, and the ids that each has claimed."""

from collections import defaultdict
from itertools import count

from rhapsody.messages.tasks import CHILD_IDS_PER_CLAIM, FIRST_CHILD, Outcome, Settled
from rhapsody.wire.channel import Channel


class Parents:
    def __init__(self) -> None:
        self._blocks = count(FIRST_CHILD // CHILD_IDS_PER_CLAIM)
        self._owners: dict[int, Channel] = {}
        self._claimed: defaultdict[Channel, list[int]] = defaultdict(list)
        self._any = False

    def claim_ids(self, channel: Channel) -> int:
        block = next(self._blocks)
        self._owners[block], self._any = channel, True
        self._claimed[channel].append(block)
        return block * CHILD_IDS_PER_CLAIM

    def on_close(self, channel: Channel) -> None:
        for block in self._claimed.pop(channel, ()):
            del self._owners[block]

    def owner_of(self, child: int) -> Channel | None:
        return self._owners.get(child // CHILD_IDS_PER_CLAIM)

    def deliver(self, outcomes: list[Outcome]) -> list[Outcome]:
        """Sends the outcomes of children to their parents, and gives back those of the script's own tasks."""
        if not self._any:
            return outcomes
        by_owner: defaultdict[Channel, list[Outcome]] = defaultdict(list)
        for outcome in outcomes:
            if owner := self._owners.get(outcome.task // CHILD_IDS_PER_CLAIM):
                by_owner[owner].append(outcome)
        for owner, theirs in by_owner.items():
            owner.send(Settled(theirs))
        return [outcome for outcome in outcomes if outcome.task < FIRST_CHILD]
