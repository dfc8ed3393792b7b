"""Ray's tasks and bare actors, without the dashboard."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import coupling
import ray
import timing
from workloads import WORKERS, Echo, echo, increment, run_true


def noop(scratch: Path) -> list[float]:
    return _burst_rates(scratch, echo)


def single(scratch: Path) -> list[float]:
    with local_ray(scratch):
        task = ray.remote(echo)
        return timing.latencies(lambda x: ray.get(task.remote(x)))


def chain(scratch: Path) -> list[float]:
    def run(steps: range) -> int:
        last: Any = steps.start
        for _ in steps:
            last = task.remote(last)
        return ray.get(last)

    with local_ray(scratch):
        task = ray.remote(increment)
        return timing.chain_rates(run)


def commands(scratch: Path) -> list[float]:
    return _burst_rates(scratch, run_true)


def calls(scratch: Path) -> list[float]:
    with local_ray(scratch):
        return asyncio.run(timing.in_flight_rates(_actors()))


def latency(scratch: Path) -> list[float]:
    with local_ray(scratch):
        submit = _actors()
        return timing.latencies(lambda x: ray.get(submit(x)))


def array(scratch: Path) -> list[float]:
    """The reference goes to the reader in an actor call, since one that is pickled by hand is never freed."""

    def hand_over(key: str, value: Any) -> float:
        held[key] = ray.put(value)
        return ray.get(reader.total.remote(held[key]))

    held: dict[str, Any] = {}
    with local_ray(scratch):
        reader = ray.remote(Reader).remote()
        return coupling.time_arrays(hand_over, held.pop)


class Reader:
    def total(self, array: Any) -> float:
        return float(array.sum())


@contextmanager
def local_ray(scratch: Path) -> Iterator[None]:
    # Ray lowers its workers' priority, so other load would hurt it more than the other entrants.
    os.environ["RAY_worker_niceness"] = "0"
    # Without "local", Ray would join a cluster that is already up.
    ray.init("local", num_cpus=WORKERS, include_dashboard=False, log_to_driver=False, _temp_dir=str(scratch))
    try:
        yield
    finally:
        ray.shutdown()


class Replica:
    """A bare actor has no batching: each call is a batch of one."""

    def __init__(self) -> None:
        self.model = Echo()

    def call(self, x: int) -> int:
        return self.model([x])[0]


def _burst_rates(scratch: Path, function: Callable[[int], int]) -> list[float]:
    with local_ray(scratch):
        task = ray.remote(function)
        return timing.burst_rates(lambda inputs: ray.get([task.remote(x) for x in inputs]))


def _actors() -> Callable[[int], Any]:
    actors = [ray.remote(Replica).remote() for _ in range(WORKERS)]
    ray.get([actor.call.remote(-2) for actor in actors])
    return lambda x: actors[x % WORKERS].call.remote(x)
