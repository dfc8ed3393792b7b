"""What the tasks of one name have been seen to draw."""

from math import inf, sqrt

_LEAST_GAIN = 0.05
_DOUBLING_SECONDS, _TRUSTED_SECONDS = 0.5, 3.0
_MEAN_SECONDS, _PEAK_HALF_LIFE = 30.0, 120.0
_BURST = 1.25
"""A peak that is less above the mean is noise."""


class Peaks:
    """Work draws in bursts, so what it needs is its highest draw of the last minutes."""

    __slots__ = ("_at", "_low", "_mean", "_peak")

    def __init__(self) -> None:
        self._at: float | None = None
        self._mean = self._peak = 0.0
        self._low = inf

    def observe(self, watts: float, now: float) -> None:
        if self._at is None:
            self._mean = watts
        else:
            self._peak = self.fade(self._peak, now)
            # A gap in the readings is a pause, or a time in which no task of the name ran.
            self._mean += min(now - self._at, 1.0) / _MEAN_SECONDS * (watts - self._mean)
        self._at, self._peak = now, max(self._peak, watts)
        self._low = min(self._low, watts)

    @property
    def has_bursts(self) -> bool:
        return self._peak > _BURST * self._low

    def copy_to(self, other: "Peaks", units: float, now: float) -> None:
        other._mean, other._peak = self._mean / units, max(other.fade(other._peak, now), self._peak / units)
        other._at = now

    def over(self, watts: float, now: float) -> float:
        """The peak, if it stands out above this figure."""
        peak = self.fade(self._peak, now)
        return peak if peak > _BURST * watts else watts

    def fade(self, watts: float, now: float) -> float:
        """What is left of the latest figure, which may have been another's burst."""
        if self._at is None or watts <= self._mean:
            return watts
        return self._mean + (watts - self._mean) * float(0.5 ** ((now - self._at) / _PEAK_HALF_LIFE))


class Learned:
    """Watts above idle, for a core or for a GPU."""

    __slots__ = ("_known_since", "_variance", "_weight", "has_ended", "mean", "peaks")

    def __init__(self) -> None:
        self.mean = self._variance = self._weight = 0.0
        self.has_ended = False
        self._known_since = inf
        self.peaks = Peaks()

    def expected(self, now: float) -> float:
        return self.peaks.over(self.mean + sqrt(self._variance), now)

    def observe(self, watts: float, weight: float, now: float) -> None:
        """A whole reading has the weight 1."""
        self._weight += weight
        gain, error = max(weight / self._weight, _LEAST_GAIN * weight), watts - self.mean
        self.mean += gain * error
        self._variance = (1 - gain) * (self._variance + gain * error * error)
        if self._weight >= 1:
            self._known_since = min(self._known_since, now)

    @property
    def is_known(self) -> bool:
        return self._weight >= 1

    def is_trusted(self, now: float) -> bool:
        """A task's first moments may say little about the rest."""
        return now - self._known_since >= (0 if self.has_ended else _TRUSTED_SECONDS)

    def most_at_once(self, now: float) -> float:
        """How many tasks may run on so little knowledge."""
        if self.is_trusted(now):
            return inf
        return 1 if now < self._known_since else 2 ** (1 + (now - self._known_since) / _DOUBLING_SECONDS)


class Draw:
    __slots__ = ("core", "gpu", "holders")

    def __init__(self) -> None:
        self.core, self.gpu = Learned(), Learned()
        self.holders = 0
