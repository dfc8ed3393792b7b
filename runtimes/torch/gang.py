"""The agent's side of a warm gang of torch ranks."""

import re
from collections.abc import Hashable
from typing import Any

from rhapsody.messages.plugins import Host
from rhapsody.messages.tasks import Meet, Run
from rhapsody.messages.values import Failure
from rhapsody.runtimes.mpi.gang import Gang
from rhapsody.runtimes.workers import CommandWorker
from rhapsody.wire.channel import Channel

_LOST_A_PEER = re.compile(r"(?i)Connection (closed|reset) by|Broken pipe|DistNetworkError|remote process exited")


class TorchGang(Gang):
    main = "rhapsody.runtimes.torch.gang_main"
    runs_ahead = False

    def __new__(cls, host: Host, first: Run) -> Any:
        """A command's ranks are started anew for each attempt, which any worker can do."""
        return super().__new__(cls) if first.template.function else CommandWorker(host, first)

    def __init__(self, host: Host, first: Run) -> None:
        super().__init__(host, first)
        self._meeting: dict[Channel, Meet] = {}

    @staticmethod
    def flavour(run: Run) -> Hashable:
        return Gang.flavour(run) if run.template.function else CommandWorker.flavour(run)

    def _on_messages(self, channel: Channel, messages: list[Any]) -> None:
        for message in messages:
            if isinstance(message, Meet):
                self._on_meet(channel, message)
            else:
                super()._on_messages(channel, [message])

    def _on_meet(self, channel: Channel, meet: Meet) -> None:
        self._meeting[channel] = meet
        if len(self._meeting) == self._size:
            for waiting in self._meeting:
                waiting.send(self._meeting[self._ranks[0]])
            self._meeting = {}

    def _is_consequence(self, failure: Failure) -> bool:
        return bool(_LOST_A_PEER.search(failure.message))
