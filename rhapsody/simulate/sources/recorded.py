"""One task of a recorded run, and the work that stands for it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from msgspec.structs import replace

from rhapsody.messages.power import Usage
from rhapsody.messages.tasks import Outcome
from rhapsody.simulate.workload import Work


@dataclass(slots=True, eq=False)
class Recorded:
    work: Work
    submitted: float
    start: float = 0.0
    end: float = 0.0
    joules: float = 0.0
    """Above idle."""
    has_run: bool = False
    children: list["Recorded"] = field(default_factory=list)

    def add_attempt(self, outcome: Outcome, is_last: bool) -> None:
        """A task takes as long as all of its attempts did."""
        work, usage = self.work, outcome.usage or Usage()
        if outcome.attempt and outcome.end:
            self.start, self.end = self.start or outcome.start, outcome.end
            least, seconds = work.template.shape.ranks or 1, max(outcome.end - outcome.start - usage.paused, 0.0)
            work.seconds += seconds * (usage.ranks or least) / least
            if usage.joules is not None and work.seconds:
                self.joules += usage.watts * seconds
                work.watts = self.joules / work.seconds / least
            work.can_stop |= bool(outcome.failure and outcome.failure.reason == "preempted")
        self.has_run = is_last and bool(self.end)

    def unfolded(self, next_id: Callable[[], int], after: tuple[int, ...] = ()) -> Iterator[Work]:
        """A parent lends its cores while it waits. So it is a part before each round of children, and one after."""
        work, busy_from = self.work, self.start
        after, awaited = (*work.after, *after), list[int]()
        for child in (child for child in self.children if child.has_run):
            if child.submitted >= busy_from or not awaited:
                part = replace(work, id=next_id(), seconds=max(child.submitted - busy_from, 0.0), origin="part")
                part.after, part.group, part.delay, part.ended = (*after, *awaited), 0, 0.0, 0
                yield part
                after, awaited = (part.id,), []
            yield from child.unfolded(next_id, after)
            awaited.append(child.work.id)
            busy_from = max(busy_from, child.end)
        if awaited:
            work.seconds, work.group = max(self.end - busy_from, 0.0), 0
        work.after = (*after, *awaited)
        yield work
