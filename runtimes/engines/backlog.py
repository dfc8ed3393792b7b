"""The head of a pool with `(min, max)` replicas tells how much work its engine has, as a gateway does for calls."""

from rhapsody.messages.services import Load, StartEngine
from rhapsody.wire.connection import Connection

REPORT_SECONDS = 0.5


class Backlog:
    def __init__(self, start: StartEngine, agent: Connection) -> None:
        self._start, self._agent = start, agent
        self._told: Load | None = None

    def tell(self, running: int, queued: int) -> None:
        """In no node's name, since the head's node may have a gateway too."""
        load = Load("", self._start.plan.name, self._start.generation, running, queued, 0)
        if load != self._told:
            self._told = load
            self._agent.send(load)
