"""Completes the evidence that workers gather with what only the controller knows, before it is recorded."""

import os
from collections.abc import Callable
from math import inf
from typing import NamedTuple

from rhapsody.controller.resume.files import writes
from rhapsody.controller.resume.services import Services, View
from rhapsody.messages.evidence import NO_TASK, SOME_FUNCTION, Evidence
from rhapsody.messages.tasks import Outcome, Submit, Template
from rhapsody.messages.values import Exited

_TICK_SECONDS = 0.01
"""A file's time may lag behind the clock by this much."""


class Try(NamedTuple):
    """A task's earlier attempts."""

    since: float
    until: float
    found: frozenset[bytes] = frozenset()
    """The files that are known to have been there before."""


class Dossiers:
    def __init__(self, services: Services, template_of: Callable[[int], Template | None], began: float) -> None:
        """`template_of` knows the unfinished tasks."""
        self.tried: dict[int, Try] = {}
        self._services, self._template_of, self._began = services, template_of, began
        self._views: dict[int, View] = {}
        self._used_by_functions: set[str] = set()
        """Over HTTP or in a subprocess, where function tasks share a token. So any that ends later may be the one."""
        self._gathered: dict[int, Evidence] = {}
        """What a task's children, and its own requests over HTTP, have used."""
        self._parent_of: dict[int, tuple[int, bool]] = {}
        """For each child also whether it has its parent's PATH."""

    def submitted(self, submit: Submit) -> None:
        """Also for tasks that will replay."""
        if self._services.now:
            self._views |= dict.fromkeys([given.task for given in submit.submissions], self._services.now)
        if submit.parent and (theirs := self._template_of(parent := submit.parent[0])):
            template, family = submit.template, self._gathered.setdefault(parent, Evidence())
            if template.resume is False:
                family.doubt = f"its child {template.name!r} has resume=False"
            for given in submit.submissions:
                self._parent_of[given.task] = parent, _path_of(template) == _path_of(theirs)
                family.outputs += map(os.fsencode, writes(template, given))

    def on_use(self, task: int, service: str) -> None:
        if task == SOME_FUNCTION:
            self._used_by_functions.add(service)
        elif task == NO_TASK:
            self._services.used_unseen.add(service)
        elif self._template_of(task):
            self._gathered.setdefault(task, Evidence()).services[service] = b""

    def settled(self, outcomes: list[Outcome]) -> None:
        involved = self._views or self._gathered or self._parent_of or self.tried or self._used_by_functions
        for outcome in outcomes:
            if involved or ((evidence := outcome.evidence) and (evidence.left or evidence.services)):
                self._complete(outcome)

    def replayed(self, outcomes: list[Outcome]) -> None:
        if self._views or self._parent_of:
            for outcome in outcomes:
                self._views.pop(outcome.task, None)
                self._tell_parent(outcome)

    def _complete(self, outcome: Outcome) -> None:
        view, tried = self._views.pop(outcome.task, {}), self.tried.pop(outcome.task, None)
        family, evidence = self._gathered.pop(outcome.task, None), outcome.evidence
        if evidence and evidence.left:
            if outcome.attempt > 1:
                tried = tried._replace(until=inf) if tried else Try(self._began, inf)
            if tried:
                _accept_own_files(evidence, tried)
            evidence.left = {}
        if self._used_by_functions and type(outcome.value) is not Exited:
            family = family or Evidence()
            family.services |= dict.fromkeys(self._used_by_functions, b"")
        if family and family != Evidence():
            evidence = outcome.evidence = evidence or Evidence()
            evidence.add(family)
        if evidence and evidence.services:
            evidence.services = self._services.as_in(view, evidence.services)
        self._tell_parent(outcome)

    def _tell_parent(self, outcome: Outcome) -> None:
        parent, same_path = self._parent_of.pop(outcome.task, (0, True))
        if outcome.evidence and (family := self._gathered.get(parent)):
            family.add(outcome.evidence)
            if outcome.evidence.programs and not same_path:
                family.programs = {}
                family.doubt = "a child of it ran a program from another PATH"


def _accept_own_files(evidence: Evidence, tried: Try) -> None:
    """A file that an earlier try has made and this one rewrites is a product, which must only stay as it was left."""
    for path, left in evidence.left.items():
        if path not in tried.found and tried.since - _TICK_SECONDS <= evidence.files[path][1] / 1e9 <= tried.until:
            evidence.files[path] = left


def _path_of(template: Template) -> object:
    if template.setup:
        return template.setup, template.env, template.stage, template.workdir
    return dict(template.env).get("PATH")
