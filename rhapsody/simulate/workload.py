"""What is simulated, whichever source it comes from."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal

from msgspec import Struct

from rhapsody.messages.allocation import NodeInfo, Shape
from rhapsody.messages.power import Rating
from rhapsody.messages.tasks import Template


class Work(Struct, gc=False):
    """One task."""

    id: int
    template: Template
    seconds: float
    """At its least size. An elastic task is taken to scale perfectly."""
    after: tuple[int, ...] = ()
    delay: float = 0.0
    """It is submitted so long after the one before it, or after `ended` tasks have ended if that is later."""
    ended: int = 0
    watts: float | None = None
    """What each rank draws above idle."""
    group: int = 0
    can_stop: bool = False
    origin: Literal["script", "child", "part"] = "script"
    """A part is a stretch of a parent's own work, before its last. Only the script's tasks count as `ended`."""


class Sizing(Struct, gc=False):
    """A service is started, scaled or, with 0 replicas, stopped. It has no calls, so it only holds its resources."""

    name: str
    shape: Shape
    least: int
    most: int
    priority: int = 0
    delay: float = 0.0
    ended: int = 0


@dataclass
class Workload:
    steps: list[Work | Sizing] = field(default_factory=list)
    """What the script does, in order."""
    policies: list[object] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    """By a reason that completes "left out:"."""
    notes: list[str] = field(default_factory=list)
    nodes: list[NodeInfo] = field(default_factory=list)
    """Those on which it was recorded."""
    idle: Rating = field(default_factory=Rating)
    services_watts: float = 0.0
    is_measured: bool = False
    """The watts of its tasks stem from sensors."""

    @property
    def works(self) -> list[Work]:
        return [step for step in self.steps if isinstance(step, Work)]
