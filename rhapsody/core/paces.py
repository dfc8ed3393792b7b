"""How long each rank of an attempt works for a step. Ranks in lockstep beat alike, so their waits are left out."""

from collections import Counter
from collections.abc import Iterator
from statistics import median_low

from rhapsody.messages.plugins import WatchPolicy
from rhapsody.messages.watch import Pulse

_WINDOW_SECONDS = 1.0
_WINDOWS = 3
"""So many in a row are steady."""


class Paces:
    def __init__(self) -> None:
        self._before: dict[int, Pulse] = {}
        self._streaks: Counter[int] = Counter()
        self._reported: set[int] = set()

    def forget(self) -> None:
        self._before, self._streaks = {}, Counter()

    def stragglers(self, pulses: list[Pulse], policy: WatchPolicy) -> Iterator[tuple[int, float, float]]:
        """Each once, with its seconds for a step and those of its peers."""
        beating = {pulse.rank: pulse for pulse in pulses if pulse.beats}
        if beating.keys() != self._before.keys():
            self._before = beating
            return
        spans = [(self._before[rank], pulse) for rank, pulse in beating.items()]
        if len(spans) < 2 or any(new.beat_at - old.beat_at < _WINDOW_SECONDS for old, new in spans):
            return
        self._before = beating
        counts_work = all(new.units > old.units for old, new in spans)
        steps = [new.units - old.units if counts_work else max(new.beats - old.beats, 1) for old, new in spans]
        paces = [max(new.busy - old.busy, 0) / count for (old, new), count in zip(spans, steps, strict=True)]
        typical = median_low(paces)
        for (old, new), count, pace in zip(spans, steps, paces, strict=True):
            lags = policy.lags(pace, typical, (new.beat_at - old.beat_at) / count)
            self._streaks[new.rank] = self._streaks[new.rank] + 1 if lags else 0
            if self._streaks[new.rank] >= _WINDOWS and new.rank not in self._reported:
                self._reported.add(new.rank)
                yield new.rank, pace, typical
