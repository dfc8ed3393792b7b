"""Rhapsody, with its defaults."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timing
from workloads import MAX_BATCH, WORKERS, Echo

import rhapsody as rh


def noop(scratch: Path) -> list[float]:
    with rh.Session(scratch / "run", cores=WORKERS) as session:
        return timing.executor_rates(session)


def calls(scratch: Path) -> list[float]:
    with _model(scratch) as model:
        return asyncio.run(timing.in_flight_rates(model.submit))


def latency(scratch: Path) -> list[float]:
    with _model(scratch) as model:
        return timing.latencies(model.call)


@contextmanager
def _model(scratch: Path) -> Iterator[Any]:
    with rh.Session(scratch / "run", cores=WORKERS) as session:
        model = session.start(rh.Service("m", model=Echo, replicas=WORKERS, max_batch=MAX_BATCH))
        model.call(-2)  # raises if the service cannot start, where the loop below would only wait
        while model.replicas < WORKERS:
            time.sleep(0.05)
        yield model
