"""Values from one process to another. Every entrant runs these same loops, around its own put, get and delete."""

import multiprocessing
import os
import socket
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import timing
from workloads import SMALL_BYTES, check, large_array

ARRAYS_PER_ROUND = 8


class Values(Protocol):
    def put(self, key: str, value: Any) -> Any:
        """May give bytes, by which the reader finds the value in place of the key."""

    def get(self, key: Any) -> Any: ...

    def delete(self, key: str) -> None: ...


def write_arrays(values: Values, meeting: Path) -> list[float]:
    """Milliseconds from the start of `put` until the reader has the sum. The first round is not counted."""
    array, times = large_array(), []
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(meeting))
        listener.listen()
        with listener.accept()[0] as reader:
            for turn in range((1 + timing.ROUNDS) * ARRAYS_PER_ROUND):
                array[0], key = turn + 1, f"array{turn}"
                start = time.perf_counter()
                reference = values.put(key, array)
                reader.send(reference or key.encode())
                total = float(reader.recv(64))
                times.append((time.perf_counter() - start) * 1000)
                check(array.size + turn, total)
                values.delete(key)
    starts = range(ARRAYS_PER_ROUND, len(times), ARRAYS_PER_ROUND)
    return [statistics.median(times[start : start + ARRAYS_PER_ROUND]) for start in starts]


def read_arrays(values: Values, meeting: Path) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as writer:
        while writer.connect_ex(str(meeting)):
            time.sleep(0.01)
        while told := writer.recv(1 << 16):
            array = values.get(told.decode() if told.startswith(b"array") else told)
            writer.send(str(array.sum()).encode())
            del array


def between_processes(connect: Callable[[], Values], scratch: Path) -> list[float]:
    meeting = scratch / "meeting"
    reader = multiprocessing.get_context("fork").Process(target=lambda: read_arrays(connect(), meeting))
    reader.start()
    times = write_arrays(connect(), meeting)
    reader.join()
    return times


def small_round_trips(put: Callable[[str, bytes], object], get: Callable[[str], bytes]) -> list[float]:
    """Microseconds for a put and then a get."""
    filler = os.urandom(SMALL_BYTES - 8)

    def round_trip(x: int) -> int:
        put("small", x.to_bytes(8, signed=True) + filler)
        return int.from_bytes(get("small")[:8], signed=True)

    return [1000 * milliseconds for milliseconds in timing.latencies(round_trip)]
