"""What a result depends on beyond its key. docs/resume.md gives the rules."""

from msgspec import Struct

Stamp = tuple[int, int]
"""A file's size and its time in nanoseconds. For a folder, the size and a hash of all that is in it."""

NO_TASK, SOME_FUNCTION, SCRIPT = 0, -1, -2
"""Who uses a service or the store, in place of a task's id. The first is a replica."""

REPLAYED = "is done: it was replayed from an earlier run"


def not_replayed(reason: str) -> str:
    """Ends a sentence about a task of a run that resumes."""
    return f"; it did not replay, since {reason or 'no earlier task had its code, arguments and dependencies'}"


class Evidence(Struct, array_like=True, omit_defaults=True, gc=False):
    """Paths are bytes, since a file's name need not be text."""

    files: dict[bytes, Stamp] = {}
    """As they were when the task began."""
    programs: dict[bytes, bytes] = {}
    """What each name led to on PATH."""
    services: dict[str, bytes] = {}
    """Those that the task used. The controller fills in what each was when the task was submitted."""
    outputs: list[bytes] = []
    """Those of its children."""
    doubt: str = ""
    """Why running it again may do something else, though all the rest is the same."""
    left: dict[bytes, Stamp] = {}
    """Those of `files` that the attempt has changed, as it left them."""

    def add(self, other: "Evidence") -> None:
        for path, stamp in other.files.items():
            self.files.setdefault(path, stamp)
        self.programs |= other.programs
        self.services |= other.services
        self.outputs += other.outputs
        self.left |= other.left
        self.doubt = self.doubt or other.doubt


class Lineage(Struct, array_like=True, gc=False):
    """A task that leaves work behind from which it can go on, in a later run and at another size."""

    name: str
    basis: str = ""
    """Set by the controller. Work that was begun on another basis is stale."""
    dependency_ran: bool = False
    """That is the latest cause for a new basis."""
