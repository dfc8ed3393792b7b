"""Runs a checked workflow in a session."""

import csv
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from dataclasses import dataclass, field, replace
from io import StringIO
from pathlib import Path
from typing import Any

from rhapsody.client.digest import hash_bytes
from rhapsody.errors import SpecError
from rhapsody.session.server import Prepared
from rhapsody.session.session import Session
from rhapsody.submitting.task_future import TaskFuture
from rhapsody.workflow.loading import Workflow
from rhapsody.workflow.mistakes import Mistake, within
from rhapsody.workflow.order import Link
from rhapsody.workflow.steps import Step, workdir_of
from rhapsody.workflow.summary import summarise
from rhapsody.workflow.sweeps import Row

_MAP_TAKES_A_CORE = "\nA map is a task. Give its service fewer replicas, or `cores: 0`."


def run(workflow: Workflow) -> bool:
    """Whether all is done. What has failed is told on stderr."""
    serve: Any = False
    if workflow.serving:
        services = frozenset(service.name for service, _ in workflow.services)
        serve = Prepared(replace(workflow.serving, services=services), workflow.folder)
    with _as_the_script(workflow.file):
        session = Session(policies=tuple(workflow.policies.values()), serve=serve)
    submitted = _Submitted(workflow, session)
    trouble: Exception | None = None
    all_in = False
    try:
        with chdir(workflow.folder), session, within(file=workflow.file):
            submitted.start()
            all_in = True
            if serve:
                session.wait_for_shutdown()
    except Exception as error:
        if isinstance(error, SpecError) and not all_in:
            raise
        trouble = error
    finally:
        # Also at the end of the walltime, which leaves as a SystemExit.
        lines = summarise(workflow, submitted.futures, trouble, session.run_dir)
        if session._server and (unseen := session._server.unseen_failure):
            lines.append(unseen)
        sys.stderr.writelines(f"{line}\n" for line in lines)
    return not lines


@contextmanager
def _as_the_script(file: Path) -> Iterator[None]:
    """A session names its run after the main module's file."""
    main = vars(sys.modules["__main__"])
    own, main["__file__"] = main.get("__file__"), str(file)
    try:
        yield
    finally:
        main["__file__"] = own


@dataclass
class _Submitted:
    workflow: Workflow
    session: Session
    futures: dict[str, list[TaskFuture]] = field(default_factory=dict)
    workdirs: dict[str, list[str]] = field(default_factory=dict)
    rows: dict[str, list[Row]] = field(default_factory=dict)

    def start(self) -> None:
        self._check_fit(in_pools=False)
        for service, line in self.workflow.services:
            with _at(f"services.{service.name}", line):
                self.session.start(service)
        if self.workflow.services:
            self.session._tracker.forget_fits()
            self._check_fit(in_pools=True)
        for step in self.workflow.steps.values():
            with _at(f"tasks.{step.name}", step.node.line):
                self._submit(step)

    def _check_fit(self, in_pools: bool) -> None:
        for (_, pool), (step, spec, label) in self.workflow.sizes.items():
            if in_pools or not pool:
                remark = _MAP_TAKES_A_CORE if "map" in step.node else label and f"\nThis is the task with {label}."
                with _at(f"tasks.{step.name}", step.node.line, remark):
                    self.session._tracker.check_fit(self.session._templates.of_spec(spec, spec.function).template)

    def _submit(self, step: Step) -> None:
        futures, workdirs = self.futures.setdefault(step.name, []), self.workdirs.setdefault(step.name, [])
        paired = [link for link in step.links if link.pairs]
        awaited = tuple(future for link in step.links if not link.pairs for future in self.futures[link.name])
        last = None
        for index, call in enumerate(step.calls(self._look_up)):
            if call.spec is not last or paired:
                last, workdir = call.spec, workdir_of(call.spec, self.workflow.folder)
                own = (self.futures[link.name][row] for link in paired for row in link.rows_for(index))
                spec = last.model_copy(update={"after": (*awaited, *own)}) if step.links else last
            futures.append(future := self.session.submit(spec, *call.args, **call.kwargs))
            workdirs.append(future.sandbox or workdir)

    def _look_up(self, link: Link, part: str, rows: Sequence[int]) -> list[Any]:
        if part == "table":
            return [self._table(link, rows)]
        found = self.futures[link.name] if part == "result" else self.workdirs[link.name]
        return [found[row] for row in rows]

    def _table(self, link: Link, rows: Sequence[int]) -> str:
        """Named by its content and written once, so that a task that reads it can replay."""
        if link.name not in self.rows:
            self.rows[link.name] = list(link.sweep.rows())
        writer = csv.writer(text := StringIO(), lineterminator="\n")
        writer.writerow([*link.sweep.names, "workdir"])
        writer.writerows([*self.rows[link.name][row], self.workdirs[link.name][row]] for row in rows)
        content = os.fsencode(text.getvalue())
        file = self.session.run_dir / "tables" / f"{hash_bytes(content).hex()[:16]}.csv"
        if not file.is_file() or file.read_bytes() != content:
            file.parent.mkdir(exist_ok=True)
            file.write_bytes(content)
        return str(file)


@contextmanager
def _at(entry: str, line: int, remark: str = "") -> Iterator[None]:
    with within(entry):
        try:
            yield
        except Mistake:
            raise
        except SpecError as error:
            raise Mistake(line, f"{error}{remark}") from None
