"""Amounts over time in a fixed number of bins, which widen as the run goes on."""

from collections.abc import Hashable
from typing import Self

import numpy as np
from numpy.typing import NDArray

BINS = 256
_FIRST_WIDTH = 1 / 256

Series = NDArray[np.float64]


class Bins:
    def __init__(self, start: float) -> None:
        self.start, self.width = start, _FIRST_WIDTH
        self.series: dict[Hashable, Series] = {}

    def copy(self) -> Self:
        twin = type(self)(self.start)
        twin.width, twin.series = self.width, {key: sums.copy() for key, sums in self.series.items()}
        return twin

    def reach(self, time: float) -> None:
        while time - self.start > BINS * self.width:
            self.width *= 2
            for sums in self.series.values():
                sums[:] = np.concatenate([sums[::2] + sums[1::2], np.zeros(BINS // 2)])

    def add(self, key: Hashable, spans: list[float]) -> None:
        """`spans` has a start, an end and a rate for each. A bin gets the rate times its share of the span."""
        starts, ends, rates = np.array(spans).reshape(-1, 3).T
        self.reach(ends.max())
        edges = np.clip((np.concatenate([starts, ends]) - self.start) / self.width, 0, BINS)
        steps, bins = np.concatenate([rates, -rates]), edges.astype(np.intp)
        # Each edge changes the rate in the rest of its own bin, and in all later ones.
        rest = np.bincount(bins, steps * (bins + 1 - edges), BINS + 1)
        later = np.cumsum(np.bincount(bins + 1, steps, BINS + 2))
        self.series[key] = self.series.get(key, 0.0) + (rest[:BINS] + later[:BINS]) * self.width
