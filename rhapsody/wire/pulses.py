"""A small file for each watched rank, which its node's agent can read whatever the rank is doing.

Its name is TASK.ATTEMPT.RANK, and all of the rank's processes share it.
A rank's wrapper may import this, so it uses next to nothing.
"""

import os
import struct
import time
from contextlib import suppress

from rhapsody.wire.flags import PULSES

STACK = ".stack"
"""Added to the name. `STACK_SIGNAL` makes the rank's speaker write its stack there, and halt."""
STACK_SIGNAL = 41
"""A real-time signal, which programs and launchers leave alone."""
OF_THE_FILE = -1
"""In place of a rank, for the progress file of a program."""

# Times are those of `time.monotonic`.
START = struct.Struct("<qd")
"""The process that lives as long as the rank, and when it began."""
SPEAKER = struct.Struct("<q")
"""The first process of the rank that can give a stack."""
SIGNS = struct.Struct("<ddd")
"""The first and the last sign of progress, and the seconds that the rank had waited for its peers by then."""
BEATS = struct.Struct("<qqdd64s")
"""How many heartbeats, units of work, the last one's time, the seconds waited by then, and its progress."""
WAITS = struct.Struct("<dd")
"""The seconds waited, and when the rank was last seen to wait."""
SPEAKER_AT = START.size
SIGNS_AT = SPEAKER_AT + SPEAKER.size
BEATS_AT = SIGNS_AT + SIGNS.size
WAITS_AT = BEATS_AT + BEATS.size
SIZE = WAITS_AT + WAITS.size


def path_of(scratch: str, name: str) -> str:
    return f"{scratch}/{PULSES}/{name}"


def announce(scratch: str, name: str) -> None:
    """Unless that has been done."""
    with suppress(OSError), open(path_of(scratch, name), "xb") as file:
        file.write(START.pack(os.getpid(), time.monotonic()).ljust(SIZE, b"\0"))


def withdraw(scratch: str, name: str) -> None:
    for path in (path_of(scratch, name), path_of(scratch, name + STACK)):
        with suppress(FileNotFoundError):
            os.unlink(path)
