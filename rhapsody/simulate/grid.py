"""What simulated nodes really draw, and what their sensors show of it."""

from collections.abc import Iterator
from dataclasses import dataclass

from rhapsody.messages.allocation import GPU_UNITS, Grant, NodeInfo, Shape
from rhapsody.messages.power import Rating, Reading, Sensor

_HOST_WINDOW, _GPU_WINDOW = 0.25, 1.0
_READ_FOR_SECONDS = 60.0
"""After a change. Later readings would all be the same."""


@dataclass(slots=True)
class _Gauge:
    watts: float
    window: float
    before: float = 0.0
    changed: float = -_GPU_WINDOW

    def read(self, now: float) -> float:
        return self.before + (self.watts - self.before) * min((now - self.changed) / self.window, 1.0)

    def add(self, watts: float, now: float) -> None:
        self.before, self.changed = self.read(now), now
        self.watts += watts


class Grid:
    def __init__(self, nodes: list[NodeInfo], rating: Rating, has_sensors: bool, more_watts: float = 0.0) -> None:
        self.joules = self.seconds_over = 0.0
        self.limit: float | None = None
        self.sensors: dict[str, list[Sensor]] = {}
        self._rating, self._now = rating, 0.0
        self._gauges: dict[str, dict[str, _Gauge]] = {}
        """By node and GPU. The cores have an empty name."""
        self._changed: dict[str, float] = {}
        host, gpu = (rating.node_watts or 0.0) + more_watts / len(nodes), rating.idle_gpu_watts or 0.0
        self.watts = sum(host + gpu * len(node.gpus) for node in nodes)
        for node in nodes if has_sensors else ():
            limit = rating.gpu_watts
            cards = [Sensor("simulated", False, (id_,), gpu, _GPU_WINDOW, limit) for id_ in node.gpus]
            self.sensors[node.name] = found = [
                Sensor("simulated" if host else "", True, (), host, _HOST_WINDOW),
                *cards,
            ]
            self._gauges[node.name] = {
                "".join(sensor.gpus): _Gauge(sensor.watts, sensor.window) for sensor in found if sensor.kind
            }

    def draw(self, shape: Shape, grant: Grant, watts: float | None, sign: int, now: float) -> None:
        """`watts` is for each rank. Without it, the rating counts."""
        self.advance(now)
        if watts is None:
            watts = self._rating.above_idle(shape.cores, shape.gpu_units / GPU_UNITS)
        self.watts += sign * watts * len(grant)
        for slot in grant if self._gauges else ():
            self._changed[slot.node] = now
            for name in slot.gpus or ("",):
                if gauge := self._gauges[slot.node].get(name):
                    gauge.add(sign * watts / (len(slot.gpus) or 1), now)

    def advance(self, now: float) -> None:
        seconds, self._now = now - self._now, now
        self.joules += self.watts * seconds
        if self.limit is not None and self.watts > self.limit * (1 + 1e-9):
            self.seconds_over += seconds

    def readings(self, now: float) -> Iterator[Reading]:
        for node, changed in list(self._changed.items()):
            yield Reading(node, [gauge.read(now) for gauge in self._gauges[node].values()])
            if now - changed > _READ_FOR_SECONDS:
                del self._changed[node]
