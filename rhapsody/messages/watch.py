"""Whether attempts get on: from agents to the core, and back."""

from typing import Literal

from msgspec import Struct

from rhapsody.messages.base import Message
from rhapsody.messages.values import Failure

State = Literal["stopped", "computing", "blocked", "communicating"]


class Pulse(Struct, array_like=True, gc=False):
    """One rank's progress. All times are seconds. A busy one leaves out the rank's waits for its peers."""

    task: int
    attempt: int
    rank: int
    quiet: float
    """Since its last sign of progress, or its start."""
    first_sign: float | None
    """After its start."""
    beats: int = 0
    units: int = 0
    """Of work: the `progress` of its last heartbeat if that is a whole number, and else `beats`."""
    beat_at: float = 0.0
    """After its start."""
    busy: float = 0.0
    """From its start to `beat_at`."""
    busy_and_quiet: float = 0.0
    progress: str = ""


class Pulses(Message):
    """All that a node has. It is sent again and again while there are any, and once when there are none left."""

    node: str
    pulses: list[Pulse]


class Examine(Message):
    """Asks what the ranks on a node are doing. It may leave them unable to go on."""

    node: str
    task: int
    attempt: int


class Finding(Struct, array_like=True, gc=False):
    pulse: Pulse
    node: str
    state: State
    stack: str


class Examined(Message):
    node: str
    task: int
    attempt: int
    findings: list[Finding]


class Condemn(Message):
    """The attempt is to be ended with this failure."""

    task: int
    attempt: int
    failure: Failure


class CheckpointWaits(Message):
    """The tasks that are held up by their checkpoints."""

    for_storage: list[int]
    for_peers: dict[int, str]
    """What each waits for."""
