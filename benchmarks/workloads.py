"""The work, which is the same for every entrant."""

import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np

WORKERS = 2
RANKS = 2
MAX_BATCH = 64
IN_FLIGHT = 256
TRUE = "/bin/true"
LARGE_BYTES, SMALL_BYTES = 64 << 20, 1 << 10

_ENVIRONMENT = dict(os.environb)


def echo(x: int) -> int:
    return x


def increment(x: int) -> int:
    return x + 1


def run_true(x: int) -> int:
    """The quickest way to a command for an engine that runs functions. Gives `x` if it exits with 0."""
    return x + os.waitpid(os.posix_spawn(TRUE, [TRUE], _ENVIRONMENT), 0)[1]


class Echo:
    def __call__(self, batch: list[int]) -> list[int]:
        return list(batch)


def check(expected: object, result: object) -> None:
    if result != expected:
        raise ValueError(f"wrong result: {result!r} in place of {expected!r}")


def large_array() -> "np.ndarray":
    import numpy as np

    return np.ones(LARGE_BYTES // 8)
