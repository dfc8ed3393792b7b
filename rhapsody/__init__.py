"""MPI simulations, model services and many small tasks, side by side in one allocation."""

from importlib import import_module
from typing import TYPE_CHECKING

from rhapsody.context import context
from rhapsody.errors import DependencyFailed, RhapsodyError, ServiceUnavailable, SpecError, TaskFailed

__all__ = [
    "Completed",
    "DependencyFailed",
    "Environment",
    "Resources",
    "Restart",
    "RhapsodyError",
    "Service",
    "ServiceUnavailable",
    "Session",
    "Shard",
    "SpecError",
    "Task",
    "TaskFailed",
    "connect",
    "context",
    "task",
]

if TYPE_CHECKING:
    from rhapsody.api.remote.connection import connect
    from rhapsody.checkpoint.shard import Shard
    from rhapsody.client.completed import Completed
    from rhapsody.session.session import Session
    from rhapsody.specs.resources import Environment, Resources
    from rhapsody.specs.restart import Restart
    from rhapsody.specs.service import Service
    from rhapsody.specs.task import Task, task
else:
    # Every worker imports this package, and most need none of these.
    _HOMES = {
        "Completed": "client.completed",
        "Environment": "specs.resources",
        "Resources": "specs.resources",
        "Restart": "specs.restart",
        "Service": "specs.service",
        "Session": "session.session",
        "Shard": "checkpoint.shard",
        "Task": "specs.task",
        "connect": "api.remote.connection",
        "task": "specs.task",
    }

    def __getattr__(name: str) -> object:
        if name == "policies":
            return import_module("rhapsody.policies")
        if name not in _HOMES:
            raise AttributeError(f"module 'rhapsody' has no attribute {name!r}")
        globals()[name] = getattr(import_module(f"rhapsody.{_HOMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return __all__
