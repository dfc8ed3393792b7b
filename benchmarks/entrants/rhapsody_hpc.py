"""Rhapsody, with its defaults."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import coupling
import http_load
import timing
from workloads import MAX_BATCH, RANKS, TRUE, WORKERS, Echo, echo, increment

import rhapsody as rh


def noop(scratch: Path) -> list[float]:
    with _session(scratch) as session:
        return timing.executor_rates(session, echo)


def single(scratch: Path) -> list[float]:
    with _session(scratch) as session:
        return timing.latencies(lambda x: session.submit(echo, x).result())


def chain(scratch: Path) -> list[float]:
    def run(steps: range) -> int:
        last: Any = steps.start
        for _ in steps:
            last = session.submit(increment, last)
        return last.result()

    with _session(scratch) as session:
        return timing.chain_rates(run)


def commands(scratch: Path) -> list[float]:
    def run(inputs: range) -> list[int]:
        futures = [session.submit(task) for _ in inputs]
        return [x + future.result().returncode for x, future in zip(inputs, futures, strict=True)]

    task = rh.Task(command=[TRUE])
    with _session(scratch) as session:
        return timing.burst_rates(run)


def mpi(scratch: Path) -> list[float]:
    task = rh.Task(function=lambda x: rh.context().comm.allreduce(x), ranks=RANKS)
    with _session(scratch) as session:
        return timing.gang_rates(lambda x: session.submit(task, x))


def start(scratch: Path) -> list[float]:
    return timing.script_times("on_rhapsody.py", scratch)


def calls(scratch: Path) -> list[float]:
    with _model(scratch) as (model, _):
        return asyncio.run(timing.in_flight_rates(model.submit))


def latency(scratch: Path) -> list[float]:
    with _model(scratch) as (model, _):
        return timing.latencies(model.call)


def http(scratch: Path) -> list[float]:
    with _model(scratch) as (model, token):
        return asyncio.run(http_load.post_rates(model.url, token))


def array(scratch: Path) -> list[float]:
    with _session(scratch) as session:
        session.submit(coupling.read_arrays, session.store, scratch / "meeting")
        return session.submit(coupling.write_arrays, session.store, scratch / "meeting").result()


def small(scratch: Path) -> list[float]:
    with _session(scratch) as session:
        return coupling.small_round_trips(session.store.put, session.store.get)


def _session(scratch: Path) -> rh.Session:
    return rh.Session(scratch / "run", cores=WORKERS)


@contextmanager
def _model(scratch: Path) -> Iterator[tuple[Any, str]]:
    with _session(scratch) as session:
        model = session.start(rh.Service("m", model=Echo, replicas=WORKERS, max_batch=MAX_BATCH))
        model.call(-2)  # raises if the service cannot start, where the loop below would only wait
        while model.replicas < WORKERS:
            time.sleep(0.05)
        yield model, session.token
