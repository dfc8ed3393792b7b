"""Which replica gets the next batch."""

from collections.abc import Mapping
from itertools import count


class LeastLoaded:
    """The one with the fewest calls in hand. Equals take turns."""

    def __init__(self) -> None:
        self._turns = count()

    def choose(self, loads: Mapping[int, int]) -> int:
        least = min(loads.values())
        equals = [replica for replica, load in loads.items() if load == least]
        return equals[next(self._turns) % len(equals)]
