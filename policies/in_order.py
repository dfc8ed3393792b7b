"""Which task starts next."""

from collections.abc import Iterator

from rhapsody.messages.allocation import Shape
from rhapsody.messages.plugins import Admit, Reserve, SchedulingView


class InOrder:
    """Oldest first. The first task that does not fit reserves its place, and later ones use the rest."""

    def decide(self, view: SchedulingView) -> Iterator[Admit | Reserve]:
        blocked: set[Shape] = set()
        while shape := view.oldest(blocked):
            if placement := view.place(shape):
                yield Admit(shape, placement)
                continue
            if not blocked:
                yield Reserve(shape, view.place_eventually(shape))
            blocked.add(shape)
