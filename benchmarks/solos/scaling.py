"""One script's map over 1 to 16 replicas on 4 nodes. Simulated: a model that sleeps stands in for a GPU."""

import time
from collections.abc import Iterator
from itertools import count, islice
from pathlib import Path

import timing
from workloads import check

import rhapsody as rh
from solos.in_a_job import in_a_job

NODES, CORES = 4, 4
BATCH, BATCH_SECONDS = 32, 0.02
SIZES = (1, 2, 4, 8, 16)


class Sleeper:
    def __call__(self, batch: list[int]) -> list[int]:
        time.sleep(BATCH_SECONDS)
        return batch


def scaling(scratch: Path) -> dict[str, list[float]]:
    rates = dict(zip(SIZES, in_a_job(job, scratch, NODES, CORES), strict=True))
    figures = {f"calls/s with {size}": rounds for size, rounds in rates.items()}
    return figures | {"calls/s a replica with 16": [rate / 16 for rate in rates[16]]}


def job() -> list[list[float]]:
    with rh.Session("run") as session:
        model = session.start(rh.Service("model", model=Sleeper, max_batch=BATCH))
        model.call(0)  # raises if the service cannot start, where the loop below would only wait
        rates = []
        for size in SIZES:
            model.scale(size)
            while model.replicas < size:
                time.sleep(0.1)
            rates.append(_rates(model.map(count()), round(size * BATCH / BATCH_SECONDS * timing.ROUND_SECONDS)))
    return rates


def _rates(outputs: Iterator[int], per_round: int) -> list[float]:
    """The map never pauses between rounds. The first two are not counted."""
    rates = []
    for first in range(0, (2 + timing.ROUNDS) * per_round, per_round):
        start = time.perf_counter()
        check(list(range(first, first + per_round)), list(islice(outputs, per_round)))
        rates.append(per_round / (time.perf_counter() - start))
    return rates[2:]
