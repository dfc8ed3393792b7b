"""What the doctor's tasks do. Each bounds its own wait, since one that hung would hide what the others found."""

import os
from array import array
from typing import TYPE_CHECKING, NamedTuple

from rhapsody.context import context
from rhapsody.doctor import driver
from rhapsody.doctor.patience import within
from rhapsody.node.gpus import find_gpus
from rhapsody.node.machine import physical_cores

if TYPE_CHECKING:
    from rhapsody.serving.handle import ServiceHandle

_SUMMED = 1 << 17
"""A megabyte, since MPI sends large messages by another path than small ones."""


class Seat(NamedTuple):
    node: str
    cpus: frozenset[int]
    cores: int


class View(NamedTuple):
    node: str
    mask: str
    ids: tuple[str, ...]
    sight: driver.Sight


class Echo:
    def __call__(self, inputs: list[str]) -> list[tuple[str, str]]:
        return [(caller, context().node) for caller in inputs]


def seat() -> Seat:
    cpus = os.sched_getaffinity(0)
    return Seat(context().node, frozenset(cpus), len(physical_cores(cpus)))


def view(seconds: float) -> View:
    mask, ids = find_gpus(os.environ)
    return View(context().node, mask, ids, driver.ask(mask, seconds))


def call(service: "ServiceHandle", seconds: float) -> tuple[str, str]:
    """This node, and what went wrong."""
    node = context().node
    try:
        caller, _ = within(seconds, lambda: service.call(node))
    except Exception as error:
        return node, str(error)
    return node, "" if caller == node else "it got the answer to another call"


def collective() -> tuple[Seat, bool]:
    """Where this rank is, and whether the sum over all ranks is right."""
    comm = context().comm
    total = array("d", bytes(8 * _SUMMED))
    comm.Allreduce(array("d", [comm.rank + 1]) * _SUMMED, total)
    return seat(), set(total) == {comm.size * (comm.size + 1) / 2}
