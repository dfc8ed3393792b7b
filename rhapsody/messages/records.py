"""The journal's records. With `Outcome` and what it holds, they are a stored format: see docs/run-directory.md."""

from typing import Literal

from msgspec import Struct

from rhapsody.messages.allocation import NodeInfo, Shape
from rhapsody.messages.base import Message
from rhapsody.messages.control import NodeLost
from rhapsody.messages.tasks import Fulfil, Outcome
from rhapsody.messages.values import Stored

STATES = ("waiting", "ready", "running", "done", "failed", "cancelled")

Stream = Literal["stdout", "stderr"]


class RunStarted(Message):
    time: float
    script: str
    nodes: list[NodeInfo]


class Submitted(Message):
    time: float
    name: str
    shape: Shape
    tasks: list[tuple[int, bytes, tuple[int, ...]]]
    """Each task's id, resume key and dependencies."""


class Started(Message):
    """Written only for attempts that last long enough for somebody to see them run."""

    task: int
    attempt: int
    node: str


class Printed(Message):
    """More output of an attempt, or the file to which all of it goes."""

    task: int
    attempt: int
    stream: Stream
    where: Stored | str


class Retried(Message):
    outcome: Outcome


class ServiceStatus(Struct):
    state: Literal["starting", "ready", "stopped", "failed"]
    ready: int
    wanted: int
    cause: str = ""


class Progress(Message):
    elapsed: float
    tasks: dict[str, int]
    cores: int
    cores_held: int
    core_seconds: float
    """Cores held by tasks and replicas, summed over time."""
    core_seconds_offered: float
    services: dict[str, ServiceStatus]
    waiting: str
    """What the oldest request that does not fit is waiting for."""


class RunEnded(Message):
    progress: Progress
    cause: str
    out_of_time: bool = False
    advanced: bool = False
    """The run got further than those before it, so another one is worth a job."""


Record = RunStarted | Submitted | Started | Printed | Retried | Outcome | Fulfil | Progress | NodeLost | RunEnded
