"""Watts and joules. `Usage` and `PowerStatus` are part of the journal's format."""

from msgspec import Struct, field

from rhapsody.errors import SpecError
from rhapsody.messages.base import Message


class Rating(Struct, frozen=True):
    """Nameplate watts, for what has no sensor and for names that have not been measured."""

    node_watts: float | None = None
    """Of an idle node, without its GPUs."""
    core_watts: float | None = None
    """What a core at work adds."""
    gpu_watts: float | None = None
    """Of a GPU at work."""
    idle_gpu_watts: float | None = None

    def check(self, prefix: str = "", idle: str = "idle_gpu_watts", busy: str = "gpu_watts") -> None:
        """Raises `SpecError` if the figures contradict each other. `idle` and `busy` are what the user calls them."""
        if self.gpu_watts is not None and (self.idle_gpu_watts or 0.0) > self.gpu_watts:
            raise SpecError(f"{prefix}{idle} is more than {busy}, which is what a GPU draws at work")

    def above_idle(self, cores: float, gpus: float) -> float:
        """What so many add when they are at work."""
        per_gpu = max((self.gpu_watts or 0.0) - (self.idle_gpu_watts or 0.0), 0.0)
        return cores * (self.core_watts or 0.0) + gpus * per_gpu

    def over(self, other: "Rating") -> "Rating":
        pairs = ((getattr(self, name), getattr(other, name)) for name in self.__struct_fields__)
        return Rating(*(theirs if ours is None else ours for ours, theirs in pairs))


class Sensor(Struct, array_like=True):
    """A part of a node with one reading. Each core and GPU is in exactly one."""

    kind: str
    """Empty where the part cannot be measured."""
    has_cores: bool
    gpus: tuple[str, ...] = ()
    watts: float = 0.0
    """Before any task ran."""
    window: float = 0.0
    """The seconds over which a reading averages, or 0 for all since the last."""
    limit: float | None = None
    """What the driver lets its GPUs draw."""
    trouble: str = ""
    """Why it cannot be measured."""


class Reading(Message):
    node: str
    watts: list[float | str]
    """For each sensor that has a kind, its watts or what is wrong with it."""


class Sample(Message):
    """Agents are to send a `Reading` this often."""

    seconds: float


class Usage(Struct, array_like=True, gc=False):
    """What an attempt has had."""

    joules: float | None = None
    watts: float = 0.0
    """Its mean draw above idle, while it was not paused."""
    paused: float = 0.0
    ranks: int = 0
    """Of an elastic task."""


class PowerStatus(Struct):
    watts: float
    joules: float
    idle_watts: float
    estimated: bool
    """Some of these figures do not stem from a sensor."""
    sensors: list[str]
    budget: float | None = None
    paused: int = 0
    joules_by_service: dict[str, float] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)
    """A sentence about each of the first few parts that are estimated, or not counted."""
