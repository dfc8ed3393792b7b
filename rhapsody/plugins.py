"""Finds runtimes and policies by entry point."""

import os
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, Literal

from rhapsody.errors import RhapsodyError


@cache
def load(kind: Literal["runtimes", "policies"], name: str) -> Any:
    if target := _own().get((f"rhapsody.{kind}", name)):
        module, _, attribute = target.partition(":")
        return getattr(import_module(module), attribute)
    from importlib.metadata import entry_points

    for entry in entry_points(group=f"rhapsody.{kind}", name=name):
        return entry.load()
    raise RhapsodyError(f"{name!r} is not among the installed {kind}. Install rhapsody-hpc with pip")


@cache
def installed(kind: Literal["runtimes", "policies"]) -> frozenset[str]:
    from importlib.metadata import entry_points

    return frozenset(entry_points(group=f"rhapsody.{kind}").names)


def with_default_policies(given: Iterable[Any]) -> dict[str, Any]:
    """By kind."""
    policies = {policy.kind: policy for policy in given}
    for kind, default in (("order", "backfill"), ("scale", "autoscale")):
        if kind not in policies:
            policies[kind] = load("policies", default)()
    return policies


def usual_runtime(is_function: bool, has_ranks: bool) -> str:
    """Of a task that names none."""
    return ("mpi" if has_ranks else "workers") if is_function else "processes"


def is_built_in(kind: Literal["runtimes", "policies"], name: str) -> bool:
    return (f"rhapsody.{kind}", name) in _own()


@cache
def _own() -> dict[tuple[str, str], str]:
    """Our own entry points, by group and name. `importlib.metadata` would read every installed package's."""
    targets, group = {}, ""
    for line in _own_entry_points_file():
        name, equals, target = line.partition("=")
        if equals:
            targets[group, name.strip()] = target.strip()
        else:
            group = line.strip("[]\n")
    return targets


def _own_entry_points_file() -> list[str]:
    for folder in sys.path:
        with suppress(OSError):
            for name in os.listdir(folder):
                if name.startswith("rhapsody_hpc-") and name.endswith(".dist-info"):
                    with open(os.path.join(folder, name, "entry_points.txt"), encoding="utf-8") as file:
                        return file.readlines()
    return []
