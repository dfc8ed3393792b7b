"""How work is driven, checked and timed. Each way gives one figure per round."""

import asyncio
import itertools
import statistics
from collections.abc import Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Executor
from time import perf_counter

from workloads import IN_FLIGHT, check, echo

ROUNDS = 5
ROUND_SECONDS = 1.0
WARM_UP_SECONDS = 3.0


def burst_rates(run: Callable[[range], Sequence[object]]) -> list[float]:
    """Tasks a second, where `run` submits a task for each input and returns all the results."""
    used = 0

    def rate(count: int) -> float:
        nonlocal used
        inputs = range(used, used + count)
        used += count
        start = perf_counter()
        results = run(inputs)
        seconds = perf_counter() - start
        for x, result in zip(inputs, results, strict=True):
            check(x, result)
        return count / seconds

    count = 64
    rate(count)  # waits for start-up, which is no part of the warm-up
    warm = perf_counter() + WARM_UP_SECONDS
    while perf_counter() < warm:
        count = max(1, round(rate(count) * ROUND_SECONDS))
    return [rate(count) for _ in range(ROUNDS)]


def executor_rates(executor: Executor) -> list[float]:
    def run(inputs: range) -> list[int]:
        futures = [executor.submit(echo, x) for x in inputs]
        return [future.result() for future in futures]

    return burst_rates(run)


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
