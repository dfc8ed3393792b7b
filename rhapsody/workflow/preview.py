"""`--dry-run`: what a file would run, with its values as they were understood."""

from collections.abc import Iterator
from datetime import timedelta
from signal import Signals
from textwrap import indent
from typing import Any

from rhapsody.specs.base import Spec
from rhapsody.specs.units import count, format_size
from rhapsody.workflow.loading import Workflow
from rhapsody.workflow.maps import Map
from rhapsody.workflow.steps import KINDS, Call, Step

_DURATIONS = ("timeout", "estimate", "start_timeout", "stall_timeout", "call_timeout", "grace", "idle")


def preview(workflow: Workflow) -> Iterator[str]:
    for name, policy in workflow.policies.items():
        yield f"policy {name}: {policy!r}"
    for service, _ in workflow.services:
        yield f"service {service.name}"
        yield from (f"  {name}: {text}" for name, text in _settings(service).items() if name != "name")
    if serving := workflow.serving:
        yield "serve"
        yield from (f"  {name}: {text}" for name, text in _settings(serving.limits).items())
        yield from (f"  template {name}({', '.join(one.parameters)})" for name, one in serving.templates.items())
    for step in workflow.steps.values():
        yield from _step(step, workflow)
    yield f"{count(workflow.task_count, 'task')} would run. Nothing was started."


def _step(step: Step, workflow: Workflow) -> Iterator[str]:
    order = "".join(f", after {'each ' if link.pairs else ''}{link.name}" for link in step.links)
    yield f"{step.name}: {count(step.sweep.size, 'task')}{order}"
    varying = step.varying_fields()
    for index, call in enumerate(step.calls(workflow.stand_ins)):
        settings = _task_settings(step, call) if varying or not index else {}
        if not index:
            yield from (f"  {name}: {text}" for name, text in settings.items() if name not in varying)
        if call.row:
            yield f"  {step.sweep.label(call.row)}"
        margin = "    " if call.row else "  "
        yield from (f"{margin}{name}: {text}" for name, text in settings.items() if name in varying)
        yield f"{margin}$ {indent(step.program.shown(call.values), f'{margin}  ').lstrip()}"


def _task_settings(step: Step, call: Call) -> dict[str, str]:
    settings = {name: text for name, text in _settings(call.spec).items() if name not in KINDS}
    if "name" not in step.node:
        del settings["name"]
    if isinstance(step.program, Map):
        del settings["outputs"]
        settings |= _settings(step.program.options)
    if step.setup:
        settings["setup"] = _shown("setup", step.setup.shown(call.values))
    return settings


def _settings(spec: Spec) -> dict[str, str]:
    return {name: _shown(name, value) for name, value in spec if name in spec.model_fields_set and value is not None}


def _shown(name: str, value: Any) -> str:
    if name == "memory":
        return f"{format_size(value)} ({value} bytes)"
    if name in _DURATIONS:
        return f"{value:.10g} s" + (f" ({timedelta(seconds=value)})" if 60 <= value < 1e9 else "")
    if name == "signal":
        return Signals(value).name
    if isinstance(value, Spec):
        return f"{{{', '.join(f'{field}: {text}' for field, text in _settings(value).items())}}}"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_shown('', item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return f"[{', '.join(_shown('', item) for item in value)}]"
    if isinstance(value, str):
        return value if value.isprintable() and value and value == value.strip() else repr(value)
    return f"{value:.10g}" if isinstance(value, float) else str(value).lower()
