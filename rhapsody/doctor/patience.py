"""Nothing that the doctor tries may take for ever."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from rhapsody.errors import SpecError
from rhapsody.specs.units import parse_duration

T = TypeVar("T")

VARIABLE = "RHAPSODY_DOCTOR_TIMEOUT"
CHECK_SECONDS = 46.0
"""With the clearing up, that is under a minute."""
MORE_TIME = f"If it is only slow, allow more time with {VARIABLE}=5m"


class Late(Exception):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"no answer within {seconds:.0f} s")


class Budget:
    """A check may use a share of the time that is left, so one that hangs leaves some for the others."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    def share(self, part: float) -> float:
        return max(0.0, part * (self._end - time.monotonic()))


def allowed_seconds() -> float:
    try:
        seconds = parse_duration(os.environ.get(VARIABLE) or str(CHECK_SECONDS))
    except ValueError as error:
        raise SpecError(f"{VARIABLE}: {error}") from None
    if not 1 <= seconds <= 86400:
        raise SpecError(f"{VARIABLE} must be between a second and a day, not {os.environ[VARIABLE]!r}")
    return seconds


def within(seconds: float, call: Callable[[], T]) -> T:
    """Raises `Late` and leaves the call behind, since one that waits for a file system cannot be interrupted."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise Late(seconds)
    return outcome.result()
