"""A small file for each watched rank, which its node's agent can read whatever the rank is doing.

Its name is TASK.ATTEMPT.RANK. A rank's wrapper may import this, so it uses next to nothing.
"""

import os
import struct
import time
from contextlib import suppress

from rhapsody.wire.flags import PULSES

STACK = ".stack"
"""Added to the name. Where that file exists, `STACK_SIGNAL` makes the rank write its stack there, and halt."""
STACK_SIGNAL = 41
"""A real-time signal, which programs and launchers leave alone."""
OF_THE_FILE = -1
"""In place of a rank, for the progress file of a program."""

# Times are those of `time.monotonic`. Each part has one writer.
START = struct.Struct("<qd")
"""The process, and when it began."""
SIGNS = struct.Struct("<ddd")
"""The first and the last sign of progress, and the seconds that the rank had waited for its peers by then."""
BEATS = struct.Struct("<qqdd64s")
"""How many heartbeats, units of work, the last one's time, the seconds waited by then, and its progress."""
WAITS = struct.Struct("<dd")
"""The seconds waited, and when the rank was last seen to wait."""
SIGNS_AT = START.size
BEATS_AT = SIGNS_AT + SIGNS.size
WAITS_AT = BEATS_AT + BEATS.size
SIZE = WAITS_AT + WAITS.size


def path_of(scratch: str, name: str) -> str:
    return f"{scratch}/{PULSES}/{name}"


def announce(scratch: str, name: str) -> None:
    """A Python program's own file takes the place of its wrapper's."""
    with suppress(OSError):  # the run may have ended
        with open(draft := f"{scratch}/pulse-{os.getpid()}-{name}", "wb") as file:
            file.write(START.pack(os.getpid(), time.monotonic()).ljust(SIZE, b"\0"))
        os.rename(draft, path_of(scratch, name))
