"""Tasks by id, in columns."""

from array import array
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rhapsody.messages.allocation import Shape
from rhapsody.messages.records import STATES

ABSENT = 0
WAITING, READY, RUNNING, DONE, FAILED, CANCELLED = range(1, len(STATES) + 1)
"""`STATES`, counted from 1."""

_SPARE_ROWS = 4096


class Kind(NamedTuple):
    name: str
    shape: Shape
    pool: str | None


class Table:
    """A row for each id from `first` on. The last four columns are 0 where a task has no such record."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.state = array("B")
        self.kind = array("I")
        self.submitted, self.outcome, self.posted = array("q"), array("q"), array("q")
        """Offsets in the journal."""
        self.printed = array("I")
        """Its latest entry in the index's `prints`."""

    def reach(self, row: int) -> None:
        if (lacking := row + 1 - len(self.state)) > 0:
            for column in (self.state, self.kind, self.submitted, self.outcome, self.posted, self.printed):
                column.frombytes(bytes(column.itemsize * (lacking + _SPARE_ROWS)))

    def keep_posted(self) -> None:
        """The other ids are given out anew in each run."""
        others = numbers(self.posted) == 0
        for column in (self.state, self.submitted, self.outcome, self.printed):
            numbers(column)[others] = 0


def numbers(column: "array[Any]") -> NDArray[Any]:
    """Not a copy. The column cannot grow while this exists, so it must not outlast an `await`."""
    return np.frombuffer(column, column.typecode)
