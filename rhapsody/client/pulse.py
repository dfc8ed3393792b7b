"""A rank's side of the watchdog."""

import faulthandler
import mmap
import os
import signal
import threading
import time
from contextlib import suppress

from rhapsody.client.waiting import Sampler
from rhapsody.wire import pulses


class PulseWriter:
    def __init__(self, scratch: str, task: int, attempt: int, rank: int) -> None:
        name = f"{task}.{attempt}.{rank}"
        pulses.announce(scratch, name)
        self._path = pulses.path_of(scratch, name)
        with open(self._path, "r+b") as file:
            self._memory = mmap.mmap(file.fileno(), pulses.SIZE)
        self._first, self._beats = 0.0, 0
        self._stack: int | None = None
        self._sampler: Sampler | None = None

    def offer_stack(self) -> None:
        """The handler is in C, so it works in any library. Only the main thread can set it."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(pulses.STACK_SIGNAL, _halt)
            self._stack = os.open(self._path + pulses.STACK, os.O_CREAT | os.O_WRONLY, 0o600)
            faulthandler.register(pulses.STACK_SIGNAL, self._stack, all_threads=False, chain=True)

    def sample_waits(self) -> None:
        self._sampler = Sampler.of_this_thread()
        self._sampler.write_to(self._memory)

    def sign(self) -> tuple[float, float]:
        now, (waited, _) = time.monotonic(), pulses.WAITS.unpack_from(self._memory, pulses.WAITS_AT)
        self._first = self._first or now
        # `pack_into` would first clear the fields, which the agent could see.
        self._memory[pulses.SIGNS_AT : pulses.BEATS_AT] = pulses.SIGNS.pack(self._first, now, waited)
        return now, waited

    def beat(self, progress: object) -> None:
        self._beats += 1
        units = progress if type(progress) is int and abs(progress) < 2**63 else self._beats
        text = b"" if progress is None else str(progress).encode(errors="replace")
        self._memory[pulses.BEATS_AT : pulses.WAITS_AT] = pulses.BEATS.pack(self._beats, units, *self.sign(), text)

    def close(self) -> None:
        if self._sampler:
            self._sampler.write_to(None)
        for path in (self._path, self._path + pulses.STACK):
            with suppress(FileNotFoundError):
                os.unlink(path)
        if self._stack is not None:
            faulthandler.unregister(pulses.STACK_SIGNAL)
            os.close(self._stack)


def _halt(signum: int, frame: object) -> None:
    """A stopped rank must be woken to write its stack. Its attempt has been given up, so it must not then finish."""
    while True:
        time.sleep(60)
