"""How many replicas a service with `(min, max)` has."""

from dataclasses import dataclass
from math import ceil, inf

from rhapsody.messages.plugins import ServiceView
from rhapsody.policies.settings import seconds_of

_HEADROOM = 1.25
_MOST_PATIENCE = 16
_CALMS_TO_FORGET = 8


@dataclass
class _Memory:
    calm_since: float
    queued_since: float | None = None
    peak: int = 0
    """The most calls at a time since `calm_since`."""
    capacity: float = 1.0
    """How many calls a replica had at a time when others had to wait."""
    shrunk_at: float = -inf
    patience: int = 1
    patient_since: float = -inf


class Autoscale:
    """Grows when calls have queued for `up` seconds, and shrinks to what the busiest of `down` seconds needed."""

    kind = "scale"

    def __init__(self, up: float | str = 1.0, down: float | str = 15.0) -> None:
        self.up, self.down = seconds_of("Autoscale: up", up), seconds_of("Autoscale: down", down)
        self._memories: dict[int, _Memory] = {}

    def replicas(self, view: ServiceView) -> int:
        memory = self._memories.setdefault(view.generation, _Memory(view.now))
        # A replica that is slow to come back is slow to go, and so is one that was missed after it went.
        calm = max(self.down, 2 * view.start_seconds) * memory.patience
        if view.starting or not view.ready:
            memory.queued_since, memory.calm_since, memory.peak = None, view.now, 0
            return view.target
        memory.peak = max(memory.peak, view.running + view.queued)
        if not view.queued:
            memory.queued_since = None
        elif memory.queued_since is None:
            memory.queued_since = view.now
        elif view.now - memory.queued_since >= self.up:
            return self._grown(view, memory, calm)
        if view.now - memory.calm_since < calm:
            return view.target
        needed = max(ceil(_HEADROOM * memory.peak / memory.capacity), view.least)
        memory.calm_since, memory.peak = view.now, 0
        if needed < view.target:
            memory.shrunk_at = view.now
        if view.now - memory.patient_since > _CALMS_TO_FORGET * calm:
            memory.patience, memory.patient_since = max(1, memory.patience // 2), view.now
        return min(needed, view.target)

    def __repr__(self) -> str:
        return f"Autoscale(up={self.up:g}, down={self.down:g})"

    def _grown(self, view: ServiceView, memory: _Memory, calm: float) -> int:
        """At most twice as many as are ready: a deep queue says little about how long it takes."""
        if view.now - memory.shrunk_at < 2 * calm:
            memory.patience, memory.shrunk_at = min(2 * memory.patience, _MOST_PATIENCE), -inf
            memory.patient_since = view.now
        memory.capacity = max(view.running / view.ready, 1.0)
        memory.queued_since, memory.calm_since, memory.peak = None, view.now, 0
        return max(view.target, view.ready + min(ceil(view.queued / memory.capacity), view.ready))
