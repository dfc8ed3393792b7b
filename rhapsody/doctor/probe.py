"""Looks at one node without a session, so that it can tell why none starts. It prints one line."""

import os
import resource
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct, json

from rhapsody.doctor.patience import Late, within

MARKER = "marker"
NOT_SHARED = "not shared"
SHARED_MEMORY = "/dev/shm"
_LIMITS = {"n": resource.RLIMIT_NOFILE, "u": resource.RLIMIT_NPROC, "v": resource.RLIMIT_AS}


class Question(Struct):
    folder: str | None
    """In hexadecimal, as is `cwd`, since a path need not be text."""
    cwd: str
    address: tuple[str, int] | None
    seconds: float


class Answer(Struct):
    python: str
    cpus: int
    limits: dict[str, int]
    """By the option of `ulimit`, and only those that are set."""
    shared_memory: int | None
    """Free bytes, or None if it cannot be used."""
    folder: str
    """What is wrong with it, if anything, as with the next two."""
    cwd: str
    network: str


def answer(question: Question, node: str) -> Answer:
    def trouble(attempt: Callable[[], str | None]) -> str:
        try:
            return within(question.seconds / 3, attempt) or ""
        except (OSError, Late) as error:
            return (getattr(error, "strerror", None) or str(error))[:100]

    # A run raises its soft limit on open files, and no other.
    limits = {option: resource.getrlimit(limit)[option == "n"] for option, limit in _LIMITS.items()}
    free = None
    with suppress(OSError):
        space = os.statvfs(SHARED_MEMORY)
        free = space.f_bavail * space.f_frsize if os.access(SHARED_MEMORY, os.W_OK) else None
    return Answer(
        python=sys.version.split()[0],
        cpus=len(os.sched_getaffinity(0)),
        limits={option: value for option, value in limits.items() if value != resource.RLIM_INFINITY},
        shared_memory=free,
        folder=trouble(lambda: _sign(_path(question.folder), node) if question.folder else None),
        cwd=trouble(lambda: os.chdir(_path(question.cwd))),
        network=trouble(lambda: socket.create_connection(question.address).close() if question.address else None),
    )


def signature(folder: Path, node: str) -> Path:
    return folder / f"from-{node}"


def _sign(folder: Path, node: str) -> str | None:
    if not (folder / MARKER).exists():
        return NOT_SHARED
    signature(folder, node).write_text(node)
    return None


def _path(encoded: str) -> Path:
    return Path(os.fsdecode(bytes.fromhex(encoded)))


if __name__ == "__main__":
    print(json.encode(answer(json.decode(sys.argv[1], type=Question), sys.argv[2])).decode(), flush=True)
    os._exit(0)
