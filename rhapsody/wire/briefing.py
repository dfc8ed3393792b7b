"""How a command that calls `rh.context()` learns which attempt it is."""

import os
from contextlib import suppress

from msgspec import json, msgpack

from rhapsody.messages.allocation import Place
from rhapsody.messages.evidence import Evidence
from rhapsody.wire.flags import ATTEMPT


def publish(place: Place) -> None:
    with suppress(FileNotFoundError), open(f"{place.scratch}/place", "wb") as file:
        file.write(json.encode(place))
        os.mkdir(f"{place.scratch}/sighted")


def brief(place: Place, task: int, attempt: int, core: int, sighted: Evidence | None) -> str:
    """In the worker. Gives the value of `ATTEMPT`. The note is named by a core of the task's, so notes stay few."""
    fd = os.open(f"{place.scratch}/sighted/{core}", os.O_CREAT | os.O_WRONLY, 0o600)
    try:
        return f"{task}.{attempt} {core} {os.write(fd, msgpack.encode(sighted))} {place.scratch}"
    finally:
        os.close(fd)


def read(rank: int) -> tuple[Place, int, int, Evidence | None] | None:
    """The place, task and attempt, and for the first rank, which is on its worker's node, the files at its start."""
    if ATTEMPT not in os.environ:
        return None
    which, core, length, scratch = os.environ[ATTEMPT].split(" ", 3)
    task, attempt = map(int, which.split("."))
    with suppress(FileNotFoundError), open(f"{scratch}/place", "rb") as file:  # or its run has ended
        place, sighted = json.decode(file.read(), type=Place), None
        if rank == 0:
            with open(f"{scratch}/sighted/{core}", "rb") as note:
                sighted = msgpack.decode(note.read(int(length)), type=Evidence | None)
        return place, task, attempt, sighted
    return None
