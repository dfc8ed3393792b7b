"""Six kinds of work at once, in one job on the test cluster. Each sleeps, and tells when it did by its own clock."""

import random
import time
from itertools import accumulate
from pathlib import Path

from workloads import check

import rhapsody as rh
from solos.in_a_job import in_a_job

NODES, CORES = 4, 8
REPLICAS = 3
"""Of the model and of the Dask pool, with a core each."""
FREE_CORES = NODES * CORES - 2 * REPLICAS
TASKS_PER_KIND = 60
SLEEP = ["bash", "-c", 'start=$EPOCHREALTIME; sleep "$1" && echo "$start $EPOCHREALTIME"', "bash"]

Span = tuple[float, float]


def mixed(scratch: Path) -> dict[str, list[float]]:
    submitted, spans = in_a_job(job, scratch, NODES, CORES)
    changes = sorted([(start, 1) for start, _ in spans] + [(end, -1) for _, end in spans])
    check(FREE_CORES, max(FREE_CORES, *accumulate(change for _, change in changes)))
    last_start = max(start for start, _ in spans)
    at_work = sum(min(end, last_start) - start for start, end in spans)
    return {
        "% at work": [100 * at_work / (FREE_CORES * (last_start - submitted))],
        "seconds with tasks queued": [last_start - submitted],
    }


def sleep(seconds: float) -> Span:
    start = time.time()
    time.sleep(seconds)
    return start, time.time()


def sleep_together(seconds: float) -> Span:
    start, _ = sleep(seconds)
    rh.context().comm.Barrier()
    return start, time.time()


class Sleeper:
    def __call__(self, batch: list[float]) -> list[Span]:
        return [sleep(seconds) for seconds in batch]


def job() -> tuple[float, list[Span]]:
    """When the tasks were submitted, and the span of each rank that ran on a core outside the services."""
    chance = random.Random(0)
    with rh.Session("run") as session:
        model = session.start(rh.Service("model", model=Sleeper, replicas=REPLICAS, max_batch=1))
        pool = session.start(rh.Service("pool", runtime="dask", replicas=REPLICAS))
        in_pool = rh.Task(function=sleep, runtime="pool", name="dask")
        # These raise if a service cannot start, where the loop below would only wait.
        model.call(0)
        session.submit(in_pool, 0).result()
        while model.replicas + pool.replicas < 2 * REPLICAS:
            time.sleep(0.1)
        submitted, work = time.time(), []
        for _ in range(TASKS_PER_KIND):
            for task in (
                rh.Task(function=sleep, name="function"),
                rh.Task(command=SLEEP, name="command"),
                rh.Task(command=SLEEP, name="mpi-command", ranks=chance.choice([2, 4, 8])),
                rh.Task(function=sleep_together, name="mpi-function", ranks=chance.choice([2, 4])),
                in_pool,
                None,
            ):
                seconds = round(chance.uniform(0.1, 5), 3)
                work.append((task, seconds, session.submit(task, seconds) if task else model.submit(seconds)))
        spans = []
        for task, seconds, future in work:
            of_ranks = _spans(future.result())
            check([True] * ((task and task.ranks) or 1), [end - start >= seconds for start, end in of_ranks])
            if task and task is not in_pool:
                spans += of_ranks
    return submitted, spans


def _spans(result: rh.Completed | list[Span] | Span) -> list[Span]:
    if isinstance(result, rh.Completed):
        lines = (line.split() for line in result.stdout.replace(",", ".").splitlines())  # bash follows the locale
        return [(float(start), float(end)) for start, end in lines]
    return result if isinstance(result, list) else [result]
