"""Files in a node's scratch folder, which reach processes that are too busy to read a socket.

Each rank's wrapper imports this, so it uses next to nothing.
"""

import os
from contextlib import suppress

STOPPING = "stopping"
"""The controller has begun to stop the run."""
SIGNALLED = "signalled-"
"""With a signal's name: it was sent to the job's processes on this node, and so to the tasks' too."""
HEEDS = "heeds-"
"""With a task's id: its function has looked at `stopping`, so it is worth waiting for."""
SEEN = "seen-"
"""With a task's id: a process that its function has forked has seen `stopping` true."""
LOST = "lost-"
"""With a node's name: the ranks that were launched together with one there must end."""
PULSES = "pulses"
"""A folder, which a run has if it has a watchdog."""

ATTEMPT = "RHAPSODY_ATTEMPT"
"""The variable that tells a command its task and attempt, as TASK.ATTEMPT, and more after a space."""


def put(scratch: str, flag: str) -> None:
    with suppress(OSError):  # the run has ended
        os.close(os.open(f"{scratch}/{flag}", os.O_CREAT | os.O_WRONLY, 0o600))


def remove(scratch: str, flag: str) -> None:
    with suppress(OSError):
        os.unlink(f"{scratch}/{flag}")


def is_up(scratch: str, flag: str) -> bool:
    return os.access(f"{scratch}/{flag}", os.F_OK)


def job_signal(scratch: str) -> str | None:
    return next((name for name in ("SIGTERM", "SIGUSR1") if is_up(scratch, SIGNALLED + name)), None)


def heeding(scratch: str) -> list[int]:
    return [*map(int, _with_prefix(scratch, HEEDS))]


def lost_nodes(scratch: str) -> list[str]:
    return _with_prefix(scratch, LOST)


def _with_prefix(scratch: str, prefix: str) -> list[str]:
    with suppress(OSError):
        return [name.removeprefix(prefix) for name in os.listdir(scratch) if name.startswith(prefix)]
    return []
