"""What the tasks of one name have been seen to draw."""

from math import inf, sqrt

_LEAST_GAIN = 0.05
_DOUBLING_SECONDS, _TRUSTED_SECONDS = 0.5, 3.0


class Learned:
    """Watts above idle, for a core or for a GPU."""

    __slots__ = ("_known_since", "_variance", "_weight", "has_ended", "mean")

    def __init__(self) -> None:
        self.mean = self._variance = self._weight = 0.0
        self.has_ended = False
        self._known_since = inf

    @property
    def expected(self) -> float:
        return self.mean + sqrt(self._variance)

    def observe(self, watts: float, weight: float, now: float) -> None:
        """A whole reading has the weight 1."""
        self._weight += weight
        gain, error = max(weight / self._weight, _LEAST_GAIN * weight), watts - self.mean
        self.mean += gain * error
        self._variance = (1 - gain) * (self._variance + gain * error * error)
        if self._weight >= 1:
            self._known_since = min(self._known_since, now)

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
