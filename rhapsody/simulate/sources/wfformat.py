"""WfCommons' record of a workflow's run, in the layout of version 1.5."""

import json
from graphlib import CycleError, TopologicalSorter
from math import ceil, inf
from pathlib import Path

import msgspec
from msgspec import Struct

from rhapsody.errors import SpecError
from rhapsody.messages.allocation import Shape
from rhapsody.messages.tasks import Template
from rhapsody.simulate.workload import Work, Workload


class _Specified(Struct):
    id: str
    name: str = ""
    parents: list[str] = []
    children: list[str] = []


class _Command(Struct):
    program: str = ""


class _Executed(Struct, rename="camel"):
    id: str
    runtime_in_seconds: float | None = None
    core_count: float | None = None
    memory_in_bytes: float | None = None
    command: _Command | None = None


class _Specification(Struct):
    tasks: list[_Specified]


class _Execution(Struct):
    tasks: list[_Executed]


class _Workflow(Struct):
    specification: _Specification
    execution: _Execution


class _Instance(Struct):
    workflow: _Workflow


def read_instance(path: Path) -> Workload:
    try:
        workflow = msgspec.convert(json.loads(path.read_bytes()), _Instance, strict=False).workflow
    except (ValueError, RecursionError, msgspec.ValidationError) as error:
        raise SpecError(f"{path} is not a WfFormat instance of version 1.5: {error}") from None
    specified = {task.id: task for task in workflow.specification.tasks}
    executed = {task.id: task for task in workflow.execution.tasks}
    if len(specified) < len(workflow.specification.tasks):
        twice = next(task.id for task in workflow.specification.tasks if specified[task.id] is not task)
        raise SpecError(f"{path}: two tasks have the id {twice!r:.80}")
    parents = _parents(path, specified)
    try:
        numbers = {id_: number for number, id_ in enumerate(TopologicalSorter(parents).static_order(), 1)}
    except CycleError as error:
        raise SpecError(f"{path}: tasks depend on each other in a cycle: {', '.join(error.args[1]):.200}") from None
    workload, untimed = Workload(), 0
    for id_, number in numbers.items():
        run = executed.get(id_) or _Executed(id_)
        untimed += not _known(run.runtime_in_seconds) and run.runtime_in_seconds != 0
        seconds = _known(run.runtime_in_seconds)
        name = (run.command and run.command.program) or specified[id_].name or id_
        shape = Shape(cores=ceil(_known(run.core_count)) or 1, memory=_rounded_up(_known(run.memory_in_bytes)))
        template = Template(name, "processes", "/", shape, estimate=seconds or None)
        workload.steps.append(Work(number, template, seconds, tuple(numbers[parent] for parent in parents[id_])))
    if untimed:
        workload.notes.append(f"{untimed:,} of the tasks have no run time, and take none")
    return workload


def _parents(path: Path, specified: dict[str, _Specified]) -> dict[str, dict[str, None]]:
    """An edge counts if either end names it."""
    parents = {id_: dict.fromkeys(task.parents) for id_, task in specified.items()}
    for id_, task in specified.items():
        for other in (*task.parents, *task.children):
            if other not in specified:
                raise SpecError(f"{path}: task {id_!r:.80} names {other!r:.80}, which is no task's id")
        for child in task.children:
            parents[child][id_] = None
    return parents


def _known(number: float | None) -> float:
    return number if number and 0 < number < inf else 0.0


def _rounded_up(memory: float) -> int:
    """To a power of two, as a user would ask, since each size is a queue of its own."""
    return 1 << (ceil(memory) - 1).bit_length() if memory else 0
