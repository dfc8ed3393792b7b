"""What has been learned about the tasks of each name."""

from collections import OrderedDict

from rhapsody.core.power.draws import Draw

_MOST_NAMES = 10_000


class Habit:
    __slots__ = ("_held", "_last", "_metered", "_used", "draw", "pace", "recent")

    def __init__(self) -> None:
        self.recent: float | None = None
        """The mean duration of the last two runs that succeeded."""
        self.pace: float | None = None
        """A duration to send tasks ahead by. It is quick to rise, since that is the safe side."""
        self.draw = Draw()
        self._last: float | None = None
        self._held = self._used = self._metered = 0.0

    def expected(self, estimate: float | None) -> float | None:
        """Estimates run high, so they are only a cap."""
        if self.recent is None or estimate is None:
            return estimate if self.recent is None else self.recent
        return min(self.recent, estimate)

    def learn(self, seconds: float, succeeded: bool) -> None:
        self.pace = seconds if self.pace is None else max(seconds, (self.pace + seconds) / 2)
        if succeeded:
            self.recent = seconds if self._last is None else (self._last + seconds) / 2
            self._last = seconds

    def hold(self, share: float, now: float) -> None:
        self._used += self._held * (now - self._metered)
        self._held, self._metered = self._held + share, now

    def usage(self, now: float, ahead: bool) -> float:
        return self._used + self._held * (now - self._metered + ahead * (self.recent or 1.0) / 2)


class Habits:
    def __init__(self) -> None:
        self._by_name: OrderedDict[str, Habit] = OrderedDict()

    def of(self, name: str) -> Habit:
        """A run in which every task has a name of its own must not grow for it, so the least used are forgotten."""
        if name in self._by_name:
            self._by_name.move_to_end(name)
        else:
            self._by_name[name] = Habit()
            if len(self._by_name) > _MOST_NAMES:
                self._by_name.popitem(last=False)
        return self._by_name[name]
