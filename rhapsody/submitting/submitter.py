"""From what the user gives to a submission with its snapshot, dependencies and key."""

import concurrent.futures
import os
import sys
import threading
from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import TYPE_CHECKING, Any

from rhapsody.client import failures
from rhapsody.client.argv import as_argument, missing_executable
from rhapsody.client.keys import Keys
from rhapsody.errors import RhapsodyError, SpecError, TaskFailed
from rhapsody.messages.evidence import Lineage
from rhapsody.messages.tasks import Submission
from rhapsody.messages.values import Blob, Failure
from rhapsody.submitting.task_future import TaskFuture
from rhapsody.submitting.templates import Prepared, Templates
from rhapsody.submitting.tracker import Tracker

if TYPE_CHECKING:
    from rhapsody.specs.task import Task

Draft = tuple[Prepared, "Task | None", Blob, bytes, list[concurrent.futures.Future[Any]]]
"""A task of which nobody has heard yet: template, spec, arguments, their part of the key, and the futures in them."""


class ShutDown(RhapsodyError, RuntimeError):
    """A `RuntimeError`, as from any executor."""


class Submitter:
    def __init__(self, tracker: Tracker, templates: Templates, keys: Keys, series: Keys | None = None) -> None:
        """`series` names the checkpoints of tasks whose keys do not last."""
        self.tracker = tracker
        self._templates = templates
        self._keys, self._series = keys, series
        self._path = os.environ.get("PATH")
        self._submitting = threading.RLock()
        self._refusal = ""

    def submit(self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TaskFuture:
        draft = self._draft(task, args, kwargs)
        prepared = draft[0]
        with self._submitting:
            self.check_open()
            self.tracker.check_fit(prepared.template)
            future = self.tracker.add(prepared.template, self._submission(draft))
        if prepared.watched:
            future.abandon()
        return future

    def submit_together(self, members: Iterable[Any]) -> list[TaskFuture]:
        drafts = [self._draft(task, tuple(args), {}) for task, *args in _checked_members(members)]
        templates = [prepared.template for prepared, *_ in drafts]
        for template in templates:
            if template.pool:
                raise SpecError(f"task {template.name!r} runs in the pool {template.pool!r}, so it cannot join a group")
        with self._submitting:
            self.check_open()
            if not drafts:
                return []
            self.tracker.check_fit_together(templates)
            return self.tracker.add_together(list(zip(templates, map(self._submission, drafts), strict=True)))

    def close(self, refusal: str) -> None:
        """Later submits raise `refusal`."""
        with self._submitting:
            self._refusal = refusal

    def check_open(self) -> None:
        tracker = self.tracker
        if trouble := tracker.trouble:
            reason = "walltime" if trouble.reason == "walltime" else "shutdown"
            raise TaskFailed(f"the run has ended: {trouble.message}\n{trouble.detail}".strip(), reason)
        if self._refusal or tracker.link.forked:
            raise ShutDown(self._refusal or "cannot schedule new futures from a forked process")

    def _draft(self, task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Draft:
        spec, templates = None, self._templates
        if type(task) is not FunctionType:
            spec, task, args, kwargs = unwrap(task, args, kwargs)
        prepared = templates.of_callable(task) if spec is None else templates.of_spec(spec, task)
        try:
            arguments, content, needs = templates.snapshots.of_arguments(args, kwargs)
        except OSError:
            raise  # from storing a large value, which is not the caller's mistake
        except Exception as error:
            raise SpecError(
                f"the arguments of {prepared.template.name!r} cannot be pickled: {failures.summary(error)}"
            ) from error
        return prepared, spec, arguments, content, needs

    def _submission(self, draft: Draft) -> Submission:
        prepared, spec, arguments, content, needs = draft
        submission = Submission(0, b"", arguments)
        if needs:
            submission.needs = tuple([self.tracker.dependency(future)[0] for future in needs])
        if spec is not None:
            if spec.after:
                awaited = [self.tracker.dependency(future) for future in spec.after]
                submission.after = tuple(task_id for task_id, _ in awaited)
                content += b"".join(sorted(key for _, key in awaited))
            elif spec.function is None and not needs:
                submission.refusal = self._missing_executable(prepared, spec)
            if spec.sandbox or spec.restart:
                name = self._keys.sandbox_name(prepared.template.name, prepared.identity + content)
                submission.lineage = Lineage(name)
                if spec.sandbox:
                    submission.sandbox = os.path.join(self.tracker.run_dir, "sandboxes", name)
        lasting = None if submission.sandbox else self._series  # a checkpoint must not outlast its sandbox
        if lasting or prepared.series_prefix:
            submission.series = (lasting or self._keys).next((prepared.series_prefix or prepared.key_prefix) + content)
        submission.key = self._keys.next(prepared.key_prefix + content)
        return submission

    def _missing_executable(self, prepared: Prepared, spec: "Task") -> Failure | None:
        """Only for a task without dependencies, since one of them might build it."""
        if spec.setup or spec.container or spec.stage:
            return None  # only its node can tell
        program = prepared.template.command[0]
        if prepared.executable_found or (spec.sandbox and os.sep in program and not os.path.isabs(program)):
            return None
        missing = missing_executable(program, spec.env.get("PATH", self._path), prepared.template.workdir)
        prepared.executable_found = missing is None
        return missing


def unwrap(
    task: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple["Task | None", Callable[..., Any] | None, tuple[Any, ...], dict[str, Any]]:
    """The spec if there is one, the function if there is one, and all arguments, a `partial`'s included."""
    # Nothing is a spec before the first one is made, and importing them takes long.
    specs = sys.modules.get("rhapsody.specs.task")
    spec = None
    while True:
        if type(task) is partial:
            task, args, kwargs = task.func, task.args + args, task.keywords | kwargs
        elif specs and isinstance(task, specs.Task):
            spec, task = spec or task, task.function
        else:
            break
    if spec and task is None:
        if kwargs:
            raise SpecError(f"a command takes no keywords, but got {min(kwargs)!r}. Set fields with .options()")
        args = tuple(value if isinstance(value, concurrent.futures.Future) else as_argument(value) for value in args)
    elif not callable(task):
        hint = " For a program, use rh.Task(command=...)." if isinstance(task, str | list) else ""
        raise SpecError(f"submit takes an rh.Task or a callable, not {task!r:.80}.{hint}")
    return spec, task, args, kwargs


def _checked_members(members: Any) -> list[tuple[Any, ...]]:
    """A task without arguments may stand alone."""
    usage = "submit_together takes a list of (task, *args)"
    # A spec is iterable too.
    if callable(members) or isinstance(members, str) or not isinstance(members, Iterable):
        raise SpecError(f"{usage}, not {members!r:.80}")
    checked = [(member,) if callable(member) else member for member in members]
    for member in checked:
        if not isinstance(member, tuple | list) or not member:
            raise SpecError(f"{usage}, but one member is {member!r:.80}")
    return checked
