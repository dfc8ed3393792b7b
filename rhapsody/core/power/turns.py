"""So that nothing waits for ever: work that can never fit the budget runs in turns, with rests in between."""

from rhapsody.core.leases import Lease

REST_SECONDS, _LEAST_TURN_SECONDS = 10.0, 2.0


class Turns:
    """A turn lasts until it has spent what the rest before it left unused, so the mean keeps to the budget."""

    def __init__(self) -> None:
        self.running: list[Lease] = []
        """Those whose turn it is. They are not paused."""
        self._began: float | None = None
        self._resting_since: float | None = None
        self._credit = self._now = 0.0

    @property
    def is_open(self) -> bool:
        """One task may start or go on, whatever it draws."""
        return self._began is not None and not any(lease.tasks and not lease.lending for lease in self.running)

    def end(self) -> None:
        self.running, self._began, self._resting_since = [], None, None

    def on_tick(self, is_starving: bool, spare_watts: float, now: float) -> None:
        """`is_starving`: work waits for power that will not come, and next to nothing else draws."""
        joules, self._now = spare_watts * (now - self._now), now
        if self._began is not None:
            self._credit += min(joules, 0.0)
            if (self._credit < 0 and now - self._began >= _LEAST_TURN_SECONDS) or (self.is_open and not is_starving):
                self.end()
                return
        if not is_starving:
            self._resting_since = None
        elif self._resting_since is None:
            self._resting_since = now
            if self._began is None:
                self._credit = 0.0
        elif now - self._resting_since >= REST_SECONDS:
            # Also within a turn, whose task may only be waiting for the next one.
            self.running, self._began, self._resting_since = [], now, None
        elif self._began is None:
            self._credit += joules
