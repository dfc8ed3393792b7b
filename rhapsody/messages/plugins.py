"""What runtimes and policies implement. The built-in ones are found by entry point, like anyone's."""

from collections.abc import Collection, Hashable, Iterator, Mapping
from typing import Protocol

from msgspec import Struct

from rhapsody.messages.allocation import Place, Placement, Shape
from rhapsody.messages.base import Message
from rhapsody.messages.services import Apply, StartReplica
from rhapsody.messages.tasks import Outcome, Run


class Admit(Struct):
    """Start the first ready task of this shape."""

    shape: Shape
    placement: Placement


class Reserve(Struct):
    """Keep other tasks off what the first ready task of this shape needs."""

    shape: Shape
    placement: Placement


class SchedulingView(Protocol):
    def oldest(self, excluding: Collection[Shape]) -> Shape | None:
        """The shape of the task that has been ready for longest."""

    def place(self, shape: Shape) -> Placement | None:
        """Where the shape fits now, outside the reservations."""

    def place_eventually(self, shape: Shape) -> Placement:
        """Where the shape fits once the running tasks have ended."""


class SchedulingPolicy(Protocol):
    def decide(self, view: SchedulingView) -> Iterator[Admit | Reserve]:
        """Each decision shows in the view before the next is asked for. Reservations last one round."""


class RoutingPolicy(Protocol):
    def choose(self, loads: Mapping[int, int]) -> int:
        """Picks one of the replicas that have room, given how many calls each has in hand."""


class Host(Protocol):
    """The node agent, as a runtime sees it."""

    place: Place

    def report(self, runner: "Runner", outcomes: list[Outcome], returned: list[int]) -> None:
        """Every attempt given to a runner is reported exactly once, when its processes are gone or idle."""

    def gone(self, runner: "Runner") -> None:
        """The runner takes no more attempts."""

    def tell(self, message: Message) -> None:
        """Sends a message to the controller."""

    async def start_ray(self) -> str:
        """Makes sure that Ray runs on this node, and gives its address."""


class Runner(Protocol):
    """Runs the attempts of one lease at a time, and stays warm in between."""

    def __init__(self, host: Host, first: Run) -> None: ...

    @staticmethod
    def flavour(run: Run) -> Hashable:
        """An idle runner is reused for a lease of the same flavour."""

    def run(self, run: Run) -> None: ...

    def recall(self) -> None: ...

    def kill(self, task: int) -> None: ...

    def close(self) -> None: ...


class ReplicaRunner(Protocol):
    """Runs one replica, and tells the controller `ReplicaLoaded`, `Applied` and, last, `ReplicaGone`."""

    def __init__(self, host: Host, start: StartReplica) -> None: ...

    def apply(self, apply: Apply) -> None: ...

    def stop(self) -> None: ...
