"""What a file may say, but probably does not mean."""

import re
from collections.abc import Iterator

from rhapsody.specs.task import Task
from rhapsody.specs.units import format_size
from rhapsody.workflow.document import NO_BREAK_SPACE, Fields, Items, texts
from rhapsody.workflow.steps import Step

Slip = tuple[int, str]
"""A line, and what to say about it."""


def of_step(step: Step) -> Iterator[Slip]:
    node = step.node
    for key in ("shell", "setup"):
        for text in texts(node.get(key, Items())):
            if (position := text.find("\xa0")) >= 0:  # bash does not split at one
                yield text.line_of(position), f"{key} {NO_BREAK_SPACE}"
    for name in step.unused:
        other_tools = re.compile(r"\$NAME\b|\$\{NAME\}|\{\{ *NAME *\}\}".replace("NAME", re.escape(name)))
        for text in texts(node):
            if found := other_tools.search(text):
                yield text.line_of(found.start()), f"{found[0]} is not filled in. For the parameter, write {{{name}}}"
                break
    if isinstance(sweep := node.get("for_each"), Fields):
        for name, values in sweep.items():
            only, *others = texts(values)
            if not (others or only.style) and re.fullmatch(r"[-+.\de]+([ ;]+[-+.\de]+)+", only):
                yield only.line, f"{name} has the one value {only!r}. Put commas between values, or quotes around one"


def small_memory(memory: int | None, node: Fields) -> Iterator[Slip]:
    if memory and memory < 1 << 20:
        cause = "A number alone counts bytes, where Slurm would count MiB"
        yield node.line_of("memory"), f"memory is only {format_size(memory)}. {cause}"


def shared_output(path: str, spec: Task, node: Fields) -> Iterator[Slip]:
    if spec.resume is None:
        fix = "Put each parameter in its name, or add `sandbox: true`"
        yield node.line_of("outputs"), f"several tasks of the sweep write {path}, so they will not resume. {fix}"
