"""What a task can ask about itself."""

import os
import threading
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from rhapsody.client import uses
from rhapsody.errors import RhapsodyError, SpecError
from rhapsody.wire import flags

if TYPE_CHECKING:
    from rhapsody.checkpoint.client import Checkpoint
    from rhapsody.children.parent import Parent
    from rhapsody.client.pulse import PulseWriter
    from rhapsody.messages.allocation import Place
    from rhapsody.messages.evidence import Evidence
    from rhapsody.serving.handle import ServiceHandle
    from rhapsody.specs.task import Task
    from rhapsody.store.client import Store
    from rhapsody.submitting.task_future import TaskFuture

_changing = threading.Lock()


class Context:
    """What `rh.context()` gives: the running task's place in the run, and its way to services and the store."""

    rank: int
    """This process's number among the task's ranks, from 0."""
    size: int
    """How many ranks this attempt has. It is 1 for a task without `ranks`."""
    attempt: int
    """The number of this attempt, from 1."""
    node: str
    """The name of the node that this process is on."""

    of_thread: "ContextVar[Context | None]" = ContextVar("context", default=None)
    """Set where tasks share a process."""
    current: "Context | None" = None
    """Set where a process runs one task at a time."""
    _task = 0
    _key = b""
    """Empty in a replica."""
    _evidence: "Evidence | None" = None
    _pin: Callable[[list[int]], None] | None = None
    _parent: "Parent | None" = None
    _checkpoint: "Checkpoint | None" = None
    _pulse: "PulseWriter | None" = None
    _sighted: "Evidence | None" = None
    """The files that the first rank has found at its start."""
    _of_command = False
    """This process is a command's, and not a worker."""
    _forked = False
    """This process is one that the task has forked."""
    _heeds = False
    """The task has looked at `stopping`, so it can be asked to stop."""
    _ended = _has_forks = _saw_stopping = False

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
            cause = "it is a command" if self._of_command else "it has no ranks or its runtime is torch"
            raise RhapsodyError(f"this task has no MPI communicator, since {cause}")
        return self._comm

    @property
    def stopping(self) -> bool:
        """Whether to save and return. A task that has seen it true has not finished, whatever it returns."""
        if self._task and not self._heeds:
            self._heeds = True
            flags.put(self._place.scratch, flags.HEEDS + self._which)
        if not self._saw_stopping and flags.must_stop(self._place.scratch, self._which):
            self._saw_stopping = True
            if self._of_command:
                from rhapsody.messages.control import SawStopping
                from rhapsody.wire.aside import ask_controller

                ask_controller(self._place, SawStopping(0, self._task))
            elif self._forked:
                flags.put(self._place.scratch, flags.SEEN + self._which)
        return self._saw_stopping

    @property
    def _which(self) -> str:
        return f"{self._task}.{self.attempt}"

    def heartbeat(self, progress: object = None) -> None:
        """Tells the run's `Watchdog`, if it has one, that this rank gets on. `progress` is a step's number, say."""
        if self._place.pulse_seconds and (pulse := self._pulse or self._open_pulse()):
            pulse.beat(progress)

    @property
    def checkpoint(self) -> "Checkpoint":
        """Where this task saves its state, and finds it again in a later attempt or run."""
        if not self._task:
            raise RhapsodyError("only a task has a checkpoint. A model has none, nor have Dask's own tasks")
        if self._checkpoint is None:
            from rhapsody.checkpoint.client import Checkpoint
            from rhapsody.client.chunks import IN_CHUNK

            if IN_CHUNK.get():
                raise SpecError("the calls of a chunk would share one checkpoint. Use map without chunksize")
            with _changing:
                if self._checkpoint is None:
                    who = self._task, self.attempt, self.rank
                    self._checkpoint = Checkpoint(self._place, who, self._sighted, self._sign)
        return self._checkpoint

    def service(self, name: str) -> "ServiceHandle":
        """The handle of the service that has this `name`."""
        from rhapsody.serving.caller import Caller
        from rhapsody.serving.handle import ServiceHandle

        if not isinstance(name, str) or not name.isprintable():
            raise SpecError(f"service takes a service's name, not {name!r:.80}")
        uses.note(name)
        return ServiceHandle(Caller.of(self._place), (name, 0))

    @property
    def store(self) -> "Store":
        """Values by key, in the memory of the run's nodes, which tasks share with each other and the script."""
        from rhapsody.store.client import Store

        return Store(self._place)

    def submit(self, task: "Task | Callable[..., Any]", /, *args: Any, **kwargs: Any) -> "TaskFuture":
        """Runs `task` with `args` and `kwargs` as a child, as `Session.submit` would.

        While this task waits for its children, others may have its cores. It ends only when they have.
        """
        if not self._task or self._of_command:
            raise RhapsodyError("only a function task can submit child tasks, and a model cannot, nor Dask's own tasks")
        if self._forked:
            raise RhapsodyError("a process that a task has forked cannot submit child tasks")
        if self._parent is None:
            from rhapsody.children.parent import Parent

            with _changing:
                if self._ended:
                    raise RhapsodyError(f"task {self._task} has ended, so it cannot submit child tasks")
                if self._parent is None:
                    self._parent = Parent(self._place, self._task, self._key, self.attempt, self.rank, self._pin)
        return self._parent.submit(task, args, kwargs)

    def _begin(self, task: int, pin: Callable[[list[int]], None] | None) -> None:
        """`pin` moves a task that has cores of its own to those that it gets back."""
        self._task, self._pin = task, pin
        # A rank may hang before its first heartbeat, and so may a retry.
        if self._place.pulse_seconds and (self.size > 1 or self.attempt > 1):
            self._open_pulse()

    def _open_pulse(self) -> "PulseWriter | None":
        from rhapsody.client.pulse import PulseWriter

        with _changing:
            if self._pulse is None and self._task and not (self._ended or self._forked):
                self._pulse = PulseWriter(self._place.scratch, self._task, self.attempt, self.rank)
                self._pulse.speak_for_the_rank(has_peers=self.size > 1)
        return self._pulse

    def _sign(self) -> None:
        if self._place.pulse_seconds and (pulse := self._pulse or self._open_pulse()):
            pulse.sign()

    def _end(self) -> None:
        with _changing:
            self._ended = True
        if self._parent:
            self._parent.close()
        if self._checkpoint:
            self._checkpoint._close()
        if self._pulse:
            self._pulse.close()
            self._pulse = None  # its mapping holds a descriptor, and this context may wait long to be collected
        if self._heeds or self._has_forks:
            self._saw_stopping |= flags.is_up(self._place.scratch, flags.SEEN + self._which)
            flags.remove(self._place.scratch, flags.HEEDS + self._which)


def _current() -> Context | None:
    return Context.of_thread.get() or Context.current


def _note_fork() -> None:
    if current := _current():
        current._forked = True


def _note_forking() -> None:
    if current := _current():
        current._has_forks = True


def _before_fork() -> None:
    """The new process may be the one that beats."""
    if (current := _current()) and current._place.pulse_seconds and not _changing.locked():
        current._open_pulse()


def _evidence_of_task() -> "Evidence | None":
    from rhapsody.messages.evidence import Evidence

    current = _current()
    if current is None or current._forked or not current._key:
        return None
    evidence: Evidence = vars(current).get("_evidence") or vars(current).setdefault("_evidence", Evidence())
    return evidence


def _begin_wait() -> tuple[int, int, bool]:
    current = _current()
    if current is None or current._forked:
        return 0, 0, False
    if current._parent:
        current._parent.lend_when_idle()  # a child may be what puts the key
    return current._task, current.rank, current._of_command


def _see_stopping() -> bool:
    """To look before it is true would pass for a task that heeds it."""
    current = _current()
    return current is not None and flags.must_stop(current._place.scratch, current._which) and current.stopping


uses.of_running_task, uses.begin_wait, uses.see_stopping = _evidence_of_task, _begin_wait, _see_stopping
os.register_at_fork(before=_before_fork, after_in_child=_note_fork, after_in_parent=_note_forking)


def _of_command() -> Context | None:
    from rhapsody.wire import briefing

    rank, size = int(os.environ.get("RHAPSODY_RANK", 0)), int(os.environ.get("RHAPSODY_SIZE", 1))
    with _changing:
        if Context.current is None and (told := briefing.read(rank)):
            place, task, attempt, sighted = told
            Context.current = here = Context(place, attempt, rank, size)
            here._of_command, here._task, here._sighted = True, task, sighted
    return Context.current


def context() -> Context:
    """The `Context` of the task, or the replica, that calls it. Anywhere else it raises `RhapsodyError`."""
    if (current := _current() or _of_command()) is None:
        raise RhapsodyError("rh.context() works only inside a task or a model")
    return current
