"""When an attempt has stalled, a rank straggles, or a node is bad."""

from rhapsody.errors import SpecError
from rhapsody.messages.plugins import NodeRecord
from rhapsody.policies.settings import seconds_of

_SLOWER, _SHARE_OF_CYCLE = 1.4, 0.2
_STRIKES, _TIMES_THE_USUAL = 3, 4


class Watchdog:
    """Ends an attempt that shows no progress for `stall` seconds, reports stragglers, and quarantines bad nodes."""

    kind = "watch"

    def __init__(self, stall: float | str) -> None:
        self.stall = seconds_of("Watchdog: stall", stall)
        if not self.stall:
            raise SpecError(f"Watchdog: stall must be more than 0 seconds, not {stall!r}")

    def lags(self, seconds: float, typical: float, cycle: float) -> bool:
        return seconds > _SLOWER * typical and seconds - typical > _SHARE_OF_CYCLE * cycle

    def distrusts(self, node: NodeRecord, others: NodeRecord) -> bool:
        """Tasks that fail now and then on any node give each some strikes. Few attempts elsewhere prove little."""
        usual = node.attempts * (others.failures + 1) / (others.attempts + 2)
        return node.strikes >= _STRIKES + _TIMES_THE_USUAL * usual

    def __repr__(self) -> str:
        return f"Watchdog(stall={self.stall:g})"
