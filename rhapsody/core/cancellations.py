"""Requests to cancel. Only its agent knows whether a task that is out on a lease has started."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from rhapsody.core.scheduler import Scheduler
from rhapsody.core.tasks import Tasks, TaskState
from rhapsody.messages.base import Message
from rhapsody.messages.control import Cancel, CancelQueued, IsRunning, Reply
from rhapsody.messages.tasks import Kill
from rhapsody.messages.values import CANCELLED


@dataclass(slots=True)
class Cancellation:
    even_running: bool = False
    questions: list[Cancel] = field(default_factory=list)


class Cancellations:
    def __init__(self, tasks: Tasks, scheduler: Scheduler) -> None:
        self.pending: dict[int, Cancellation] = {}
        """By task, until it has ended or is known to go on."""
        self._tasks = tasks
        self._scheduler = scheduler

    def on_is_running(self, question: IsRunning, now: float) -> Iterator[Message]:
        task = self._tasks.unfinished.get(question.task)
        yield Reply(question.ticket, task is not None and self._has_started(task))

    def on_cancel(self, question: Cancel, now: float) -> Iterator[Message]:
        if task := self._tasks.unfinished.get(question.task):
            yield from self._cancel(task, question.even_running)
        self.pending.setdefault(question.task, Cancellation()).questions.append(question)

    def on_cancel_queued(self, question: CancelQueued, now: float) -> Iterator[Message]:
        yield from self.cancel_all(even_running=False)
        yield Reply(question.ticket)

    def cancel_all(self, even_running: bool) -> Iterator[Message]:
        # The newest first, so that a dependent is cancelled before its dependency's end could fail it.
        for task in list(reversed(self._tasks.unfinished.values())):
            yield from self._cancel(task, even_running)

    def answer(self) -> Iterator[Reply]:
        for task_id, cancellation in list(self.pending.items()):
            task = self._tasks.unfinished.get(task_id)
            if task and not self._has_started(task):
                continue
            questions = cancellation.questions
            cancellation.questions = [question for question in questions if task and question.even_running]
            yield from (Reply(question.ticket) for question in questions if not (task and question.even_running))
            if not (task and cancellation.even_running):
                del self.pending[task_id]

    def _has_started(self, task: TaskState) -> bool:
        """A yes is final, as it is for any future, even if the agent then gives the task back unstarted."""
        if task.lease and self._scheduler.leases[task.lease].running is task:
            task.seen_running = True
        return task.seen_running or task.failures + task.losses > 0

    def _cancel(self, task: TaskState, even_running: bool) -> Iterator[Message]:
        if not even_running and self._has_started(task):
            return
        if not task.lease:
            self._tasks.drop(task, CANCELLED)
            return
        lease = self._scheduler.leases[task.lease]
        self.pending.setdefault(task.submission.task, Cancellation()).even_running |= even_running
        yield from self._scheduler.recall(lease)
        if even_running:
            yield Kill(lease.node, lease.id, task.submission.task)
