"""What a task can ask about itself."""

from typing import TYPE_CHECKING, Any

from rhapsody.errors import RhapsodyError, SpecError

if TYPE_CHECKING:
    from rhapsody.messages.allocation import Place
    from rhapsody.serving.handle import ServiceHandle


class Context:
    """The running task's `rank` of `size`, its `attempt` from 1, and the name of its `node`."""

    current: "Context | None" = None

    def __init__(self, place: "Place", attempt: int, rank: int = 0, size: int = 1, comm: Any = None) -> None:
        self.rank = rank
        self.size = size
        self.attempt = attempt
        self.node = place.node
        self._place = place
        self._comm = comm

    @property
    def comm(self) -> Any:
        """The task's own mpi4py communicator."""
        if self._comm is None:
            raise RhapsodyError("this task has no communicator, since it was not given ranks")
        return self._comm

    def service(self, name: str) -> "ServiceHandle":
        """The handle of the service that has this name."""
        from rhapsody.serving.caller import Caller
        from rhapsody.serving.handle import ServiceHandle

        if not isinstance(name, str) or not name.isprintable():
            raise SpecError(f"service takes a service's name, not {name!r:.80}")
        return ServiceHandle(Caller.of(self._place), (name, 0))


def context() -> Context:
    """Describes the function task, or the replica, that calls it."""
    if Context.current is None:
        raise RhapsodyError("rh.context() works only inside a function task or a model")
    return Context.current
