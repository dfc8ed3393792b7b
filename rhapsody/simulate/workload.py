"""What is simulated, whichever source it comes from."""

from collections import Counter
from dataclasses import dataclass, field

from msgspec import Struct

from rhapsody.messages.allocation import NodeInfo
from rhapsody.messages.power import Rating
from rhapsody.messages.services import ServicePlan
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


@dataclass
class Workload:
    works: list[Work] = field(default_factory=list)
    """In the order of their submits."""
    services: list[ServicePlan] = field(default_factory=list)
    policies: list[object] = field(default_factory=list)
    left_out: Counter[str] = field(default_factory=Counter)
    """By a reason that completes "left out, since"."""
    notes: list[str] = field(default_factory=list)
    nodes: list[NodeInfo] = field(default_factory=list)
    """Those on which it was recorded."""
    idle: Rating = field(default_factory=Rating)
    services_watts: float = 0.0
    is_measured: bool = False
    """The watts of its tasks stem from sensors."""
