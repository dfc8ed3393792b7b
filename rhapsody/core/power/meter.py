"""One sensor's watts, shared out among those who hold what it measures.

Each keeps what it was last found to draw. What a reading shows beyond that, or short of it, goes mostly to those who
have just started or stopped.
"""

from dataclasses import dataclass, field
from math import inf

from rhapsody.core.power.draws import Learned, Peaks
from rhapsody.messages.power import Sensor

_SETTLING_SECONDS = 1.0
_UNSETTLED_WEIGHT = 10
_GAIN, _UNSETTLED_GAIN, _NOISE_GAIN = 0.5, 0.8, 0.1
_TELLING_ACTIVITY = 0.5
"""Holders that were at work for less of a reading's time explain only a part of it."""
_TELLING_SECONDS = 0.25
_STILL_IDLE = 1.2


@dataclass(slots=True, eq=False)
class Part:
    """What one holder has under one meter."""

    meter: "Meter"
    cores: int
    gpus: float
    learned: Learned
    start: float
    """Of its latest spell of work."""
    banked: float
    end: float = inf
    watts: float = 0.0
    committed: float = 0.0
    """Its watts, or what it is expected to rise to."""
    peaks: Peaks = field(default_factory=Peaks)
    promised: float | None = None
    """What it drew before it was paused."""
    joules: float = 0.0
    idle_joules: float = 0.0
    seen: float = 0.0
    """In how many readings it was at work."""
    has_taught: bool = False
    has_left: bool = False

    @property
    def units(self) -> float:
        return self.gpus or self.cores or 1

    @property
    def is_at_work(self) -> bool:
        return self.end == inf

    def need(self, now: float) -> float:
        return self.peaks.over(self.watts if self.is_at_work else self.peaks.fade(self.watts, now), now)

    def leave(self, now: float) -> None:
        """It teaches at once what is known of it, since the next of its name is about to start."""
        self.has_left = self.learned.has_ended = True
        if not self.has_taught and self.seen >= _TELLING_ACTIVITY:
            self.has_taught = True
            self.learned.observe(self.watts / self.units, 1.0, now)

    def bank(self, now: float) -> None:
        seconds, self.banked = now - self.banked, now
        self.joules += seconds * self.watts * self.is_at_work
        self.idle_joules += seconds * self.meter.idle * self.meter.share_of(self)


class Meter:
    def __init__(self, node: str, sensor: Sensor, cores: int, now: float) -> None:
        self.node, self.sensor, self.cores = node, sensor, cores if sensor.has_cores else 0
        self.idle = self.reading = sensor.watts
        self.stray = 0.0
        """Watts above idle that no holder explains, such as the script's."""
        self.trouble = sensor.trouble
        self.variance = 0.0
        """Of the readings, while nothing starts or stops."""
        self.parts: dict[Part, None] = {}
        self.read_at = now

    @property
    def is_measured(self) -> bool:
        return bool(self.sensor.kind) and not self.trouble

    def share_of(self, part: Part) -> float:
        cores, gpus = self.cores, len(self.sensor.gpus)
        return ((cores and part.cores / cores) + (gpus and part.gpus / gpus)) / (bool(cores) + bool(gpus) or 1)

    def read(self, watts: float, now: float) -> None:
        seconds = now - self.read_at
        span = self.sensor.window or seconds or _TELLING_SECONDS
        activity = {
            part: worked / span
            for part in self.parts
            if (worked := min(part.end, now) - max(part.start, now - span)) > 0
        }
        explained = min(1.0, sum(activity.values()) / _TELLING_ACTIVITY)
        self.stray *= 1 - explained  # in doubt it is the holders', which is the safe side
        # Sensors differ in how far they lag, so anything from the mean over the span to the draw now is no surprise.
        mean = self.idle + self.stray + sum(part.watts * share for part, share in activity.items())
        latest = self.idle + self.stray + sum(part.watts for part in activity if part.is_at_work)
        surprise = watts - sorted((mean, latest, watts))[1]
        unsettled = {part for part in activity if not part.is_at_work or part.start > now - span - _SETTLING_SECONDS}
        if not unsettled:
            self.variance += _NOISE_GAIN * (surprise * surprise - self.variance)
        if watts < self.idle:
            self.idle += _GAIN * (watts - self.idle)
        elif not activity and watts < _STILL_IDLE * self.idle:
            self.idle += _NOISE_GAIN * (watts - self.idle)
        if not activity:
            self.stray = max(self.stray + _GAIN * (watts - self.idle - self.stray), 0.0)
        weights = {
            part: share * part.units * _UNSETTLED_WEIGHT ** ((part in unsettled) + (not part.learned.is_known))
            for part, share in activity.items()
            if surprise > 0 or part.watts
        }
        per_weight = weights and surprise * explained / sum(weights.values())
        for part, share in activity.items():
            more = max((per_weight or 0.0) * weights.get(part, 0.0), -part.watts * share)
            part.joules = max(0.0, part.joules + more * seconds)
            if part.is_at_work:
                gain = 1.0 if part.seen < 1 else _UNSETTLED_GAIN if part in unsettled else _GAIN
                part.watts, part.seen = part.watts + more * gain, part.seen + share
            if part not in unsettled:
                part.has_taught = True
                if not unsettled:  # or a neighbour's start could pass for a burst
                    part.peaks.observe(part.watts, now)
                    if part.peaks.has_bursts:
                        part.peaks.copy_to(part.learned.peaks, part.units, now)
                part.learned.observe(part.watts / part.units, 1.0, now)
            elif part.has_left and not part.has_taught:
                part.has_taught, weight = True, min(1.0, (part.end - part.start) / _TELLING_SECONDS)
                part.learned.observe((part.watts + more / share) / part.units, weight, now)
        self.reading = watts

    def forget_those_gone(self, now: float) -> None:
        self.read_at = now
        for part in [part for part in self.parts if part.has_left and part.end <= now - self.sensor.window]:
            del self.parts[part]
