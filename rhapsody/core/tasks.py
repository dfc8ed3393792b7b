"""Unfinished tasks: what each waits for, and the ready ones in a queue per shape."""

from collections import OrderedDict
from collections.abc import Collection

from msgspec import Struct

from rhapsody.messages.allocation import Shape
from rhapsody.messages.tasks import Outcome, Submission, Template
from rhapsody.messages.values import Failure


class TaskState(Struct, gc=False):
    submission: Submission
    template: Template
    blockers: int = 0
    """Unfinished dependencies."""
    turn: int = 0
    """When it became ready, as a serial number."""
    lease: int = 0
    attempts: int = 0
    failures: int = 0
    losses: int = 0
    seen_running: bool = False
    """Somebody may have been told that it has started."""


class Tasks:
    def __init__(self) -> None:
        self.unfinished: dict[int, TaskState] = {}
        self.promises: set[int] = set()
        self.queues: dict[Shape, OrderedDict[int, TaskState]] = {}
        self.waiting = 0
        self.finished = {"done": 0, "failed": 0, "cancelled": 0}
        self.settled: list[Outcome] = []
        """Final outcomes that the core has yet to announce."""
        self._dependents: dict[int, list[int]] = {}
        # What a dependent of an unsuccessful task fails with. A task that is done leaves nothing here.
        self._spoiled: dict[int, Failure] = {}
        self._turns = 0

    def add(self, template: Template, submission: Submission, refusal: Failure | None) -> None:
        task = self.unfinished[submission.task] = TaskState(submission, template)
        if submission.needs or submission.after:
            for dependency in {*submission.needs, *submission.after}:
                if dependency in self.unfinished or dependency in self.promises:
                    self._dependents.setdefault(dependency, []).append(submission.task)
                    task.blockers += 1
                else:
                    refusal = refusal or self._spoiled.get(dependency)
        if task.blockers:
            self.waiting += 1
        else:
            self.enqueue(task)
        if refusal:
            self.drop(task, refusal)

    def enqueue(self, task: TaskState) -> None:
        self._turns += 1
        task.turn = self._turns
        self._queue(task)[task.submission.task] = task

    def put_back(self, task: TaskState) -> None:
        """It keeps its turn."""
        queue = self._queue(task)
        queue[task.submission.task] = task
        queue.move_to_end(task.submission.task, last=False)

    def first(self, shape: Shape) -> TaskState:
        return next(iter(self.queues[shape].values()))

    def take(self, shape: Shape, most: int) -> list[TaskState]:
        """Tasks from the front of the queue, as long as they share one template."""
        queue = self.queues[shape]
        template = self.first(shape).template
        taken: list[TaskState] = []
        for task in queue.values():
            if task.template is not template or len(taken) == most:
                break
            taken.append(task)
        for task in taken:
            del queue[task.submission.task]
        if not queue:
            del self.queues[shape]
        return taken

    def oldest(self, excluding: Collection[Shape]) -> Shape | None:
        shapes = [shape for shape in self.queues if shape not in excluding]
        if len(shapes) > 1:
            return min(shapes, key=lambda shape: self.first(shape).turn)
        return shapes[0] if shapes else None

    def drop(self, task: TaskState, failure: Failure) -> None:
        """Ends a task that is waiting or ready."""
        self._withdraw(task)
        self.settle(Outcome(task.submission.task, failure=failure))

    def settle(self, outcome: Outcome) -> None:
        """Ends a task that is in no queue or lease, and passes the news to its dependents."""
        task = self.unfinished.pop(outcome.task)
        self.settled.append(outcome)
        if outcome.failure is None:
            self.finished["done"] += 1
            if outcome.task in self._dependents:
                self._unblock(outcome.task)
        else:
            self.finished["cancelled" if outcome.failure.reason == "cancelled" else "failed"] += 1
            self._spoil(outcome.task, f"task {outcome.task} {task.template.name!r}", outcome.failure)

    def fulfil(self, outcome: Outcome) -> None:
        self.promises.remove(outcome.task)
        if outcome.failure is None:
            self._unblock(outcome.task)
        else:
            self._spoil(outcome.task, "a future", outcome.failure)

    def _unblock(self, finished: int) -> None:
        for dependent in self._dependents.pop(finished, ()):
            if task := self.unfinished.get(dependent):
                task.blockers -= 1
                if not task.blockers:
                    self.waiting -= 1
                    self.enqueue(task)

    def _spoil(self, origin: int, label: str, failure: Failure) -> None:
        if failure.reason != "dependency":
            message = f"did not run: it depends on {label}, which {failure.message}"
            failure = Failure("dependency", message, origin=origin)
        spoiled = [origin]
        # A loop, since chains of dependents are longer than Python's stack.
        while spoiled:
            self._spoiled[current := spoiled.pop()] = failure
            for dependent in self._dependents.pop(current, ()):
                if self.unfinished.pop(dependent, None):
                    self.waiting -= 1
                    self.finished["failed"] += 1
                    self.settled.append(Outcome(dependent, failure=failure))
                    spoiled.append(dependent)

    def _withdraw(self, task: TaskState) -> None:
        if task.blockers:
            self.waiting -= 1
            return
        queue = self.queues[task.template.shape]
        del queue[task.submission.task]
        if not queue:
            del self.queues[task.template.shape]

    def _queue(self, task: TaskState) -> OrderedDict[int, TaskState]:
        queue = self.queues.get(task.template.shape)
        if queue is None:
            queue = self.queues[task.template.shape] = OrderedDict()
        return queue
