"""Values from one process to another. Entrants run these loops around their own put, get and delete."""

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
    def put(self, key: str, value: Any) -> None: ...

    def get(self, key: str) -> Any: ...

    def delete(self, key: str) -> None: ...


def time_arrays(hand_over: Callable[[str, Any], float], delete: Callable[[str], object]) -> list[float]:
    """Milliseconds from the start of a put until the reader has the sum. The first round is not counted."""
    array, times = large_array(), []
    for turn in range((1 + timing.ROUNDS) * ARRAYS_PER_ROUND):
        array[0], key = turn + 1, f"array{turn}"
        start = time.perf_counter()
        total = hand_over(key, array)
        times.append((time.perf_counter() - start) * 1000)
        check(array.size + turn, total)
        delete(key)
    starts = range(ARRAYS_PER_ROUND, len(times), ARRAYS_PER_ROUND)
    return [statistics.median(times[start : start + ARRAYS_PER_ROUND]) for start in starts]


def write_arrays(values: Values, meeting: Path) -> list[float]:
    def hand_over(key: str, array: Any) -> float:
        values.put(key, array)
        reader.send(key.encode())
        return float(reader.recv(64))

    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(str(meeting))
        listener.listen()
        with listener.accept()[0] as reader:
            return time_arrays(hand_over, values.delete)


def read_arrays(values: Values, meeting: Path) -> None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as writer:
        while writer.connect_ex(str(meeting)):
            time.sleep(0.01)
        while told := writer.recv(64):
            array = values.get(told.decode())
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
