"""How work is driven, checked and timed. Each way gives one figure per round."""

import asyncio
import itertools
import statistics
import subprocess
import sys
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from time import perf_counter
from typing import Any

from workloads import IN_FLIGHT, RANKS, check

ROUNDS = 5
ROUND_SECONDS = 1.0
WARM_UP_SECONDS = 2.0
STARTS = 11


def burst_rates(run: Callable[[range], Sequence[object]], least: int = 1, rounds: int = ROUNDS) -> list[float]:
    """Tasks a second, where `run` submits a task for each input and returns all the results."""

    def verify(inputs: range, results: Sequence[object]) -> None:
        for x, result in zip(inputs, results, strict=True):
            check(x, result)

    return _rates(run, verify, least, rounds)


def fixed_rates(run: Callable[[range], Sequence[object]], count: int) -> list[float]:
    """The same with so many tasks in each round. The first round is not counted."""
    rates = []
    for first in range(0, (1 + ROUNDS) * count, count):
        start = perf_counter()
        results = run(inputs := range(first, first + count))
        rates.append(count / (perf_counter() - start))
        check(list(inputs), results)
    return rates[1:]


def chain_rates(run: Callable[[range], object]) -> list[float]:
    """Hops a second, where `run` counts from the range's start to its stop, by one task for each step."""
    return _rates(run, lambda inputs, result: check(inputs.stop, result), 1, ROUNDS)


def executor_rates(executor: Executor, function: Callable[[int], int]) -> list[float]:
    def run(inputs: range) -> list[int]:
        futures = [executor.submit(function, x) for x in inputs]
        return [future.result() for future in futures]

    return burst_rates(run)


def gang_rates(submit: Callable[[int], Future[list[int]]]) -> list[float]:
    """Each task gives what each of its ranks got from an all-reduce of the input."""

    def run(inputs: range) -> list[list[int]]:
        futures = [submit(x) for x in inputs]
        return [future.result() for future in futures]

    def verify(inputs: range, results: list[list[int]]) -> None:
        for x, result in zip(inputs, results, strict=True):
            check([RANKS * x] * RANKS, result)

    return _rates(run, verify, 1, ROUNDS)


def script_times(name: str, scratch: Path) -> list[float]:
    """Milliseconds from starting an interpreter on a script of starts/ to its exit. The first start is not counted."""
    times = []
    for x in range(1 + STARTS):
        (folder := scratch / f"start-{x}").mkdir()
        argv = [sys.executable, Path(__file__).parent / "starts" / name, str(x)]
        start = perf_counter()
        printed = subprocess.check_output(argv, cwd=folder, text=True)
        times.append((perf_counter() - start) * 1000)
        check(f"result {x + 1}", printed.splitlines()[-1])
    return times[1:]


def _rates(run: Callable[[range], Any], verify: Callable[[range, Any], None], least: int, rounds: int) -> list[float]:
    used = 0

    def rate(count: int) -> float:
        nonlocal used
        inputs = range(used, used + count)
        used += count
        start = perf_counter()
        results = run(inputs)
        seconds = perf_counter() - start
        verify(inputs, results)
        return count / seconds

    count = 64
    rate(count)  # waits for start-up, which is no part of the warm-up
    warm = perf_counter() + WARM_UP_SECONDS
    while perf_counter() < warm:
        count = max(1, round(rate(count) * ROUND_SECONDS))
    return [rate(max(count, least)) for _ in range(rounds)]


async def in_flight_rates(call: Callable[[int], Awaitable[object]]) -> list[float]:
    """Calls a second. The callers never pause between rounds, so no round has a ramp."""
    rounds = await _keep_calling(call, IN_FLIGHT)
    return [len(gaps) / sum(gaps) for gaps in rounds]


async def awaited_latencies(call: Callable[[int], Awaitable[object]]) -> list[float]:
    return _median_milliseconds(await _keep_calling(call, 1))


def latencies(call: Callable[[int], object]) -> list[float]:
    check(-1, call(-1))  # waits for start-up
    rounds: list[list[float]] = []
    for x in _timed_inputs(rounds):
        check(x, call(x))
    return _median_milliseconds(rounds)


async def _keep_calling(call: Callable[[int], Awaitable[object]], callers: int) -> list[list[float]]:
    check(-1, await call(-1))  # waits for start-up
    rounds: list[list[float]] = []
    inputs = _timed_inputs(rounds)

    async def caller() -> None:
        for x in inputs:
            check(x, await call(x))

    await asyncio.gather(*(caller() for _ in range(callers)))
    return rounds


def _timed_inputs(rounds: list[list[float]]) -> Iterator[int]:
    """Hand out inputs until the last round ends, and add each round's gaps between them to `rounds`.

    A caller comes back for an input when its call is answered, so a gap is the time between two answers.
    """
    inputs = itertools.count()
    now = perf_counter()
    warm = now + WARM_UP_SECONDS
    while now < warm:
        yield next(inputs)
        now = perf_counter()
    for _ in range(ROUNDS):
        gaps, end = [], now + ROUND_SECONDS
        while now < end:
            yield next(inputs)
            before, now = now, perf_counter()
            gaps.append(now - before)
        rounds.append(gaps)


def _median_milliseconds(rounds: list[list[float]]) -> list[float]:
    return [statistics.median(gaps) * 1000 for gaps in rounds]
