"""The waits and slowdowns of a simulated run."""

from collections import Counter
from collections.abc import Iterable

from rhapsody.messages.values import Failure
from rhapsody.simulate.workload import Work

SLOWDOWN_THRESHOLD = 10.0
"""A task that runs for fewer seconds counts as one of so many, or the shortest would decide the mean."""


class Figures:
    """A task waits from when it is submitted and its dependencies are done, until its first start."""

    def __init__(self) -> None:
        self.ended = self.done = 0
        self.waits = self.slowdowns = 0.0
        self.left_out: Counter[str] = Counter()
        self.first_refusal = ""
        self.starts: dict[int, float] = {}
        self.ends: dict[int, float] = {}
        self._ready: dict[int, float] = {}

    def on_submit(self, works: Iterable[Work], now: float) -> None:
        self._ready.update((work.id, now) for work in works)

    def on_start(self, work: Work, now: float) -> None:
        self.starts[work.id] = now

    def on_end(self, work: Work, failure: Failure | None, now: float) -> None:
        self.ended += work.origin == "script"
        ready = self._ready.pop(work.id)
        if work.origin == "part":
            self.ends[work.id] = now
            return
        if failure:
            is_own = failure.reason != "dependency"
            self.left_out["no room at this size" if is_own else "a dependency was left out"] += 1
            if is_own and not self.first_refusal:
                self.first_refusal = f"task {work.template.name!r} {failure.message}"
            return
        for other in work.after:
            ready = max(ready, self.ends.get(other, ready))
        self.ends[work.id] = now
        start = self.starts[work.id]
        seconds = now - start if work.template.shape.most_ranks else work.seconds
        self.done += 1
        self.waits += start - ready
        self.slowdowns += max((now - ready) / max(seconds, SLOWDOWN_THRESHOLD), 1.0)
