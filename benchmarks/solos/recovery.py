"""A rank of a task with 512 MiB of state is killed. How long until the task computes again?"""

import os
import signal
import time
from pathlib import Path

from workloads import RANKS, check

import rhapsody as rh

ELEMENTS = (512 << 20) // 8 // RANKS
KILLS = 3


def recovery(scratch: Path) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {}
    for kind, runtime in (("MPI", None), ("torch", "torch")):
        starts, recoveries = [], []
        for turn in range(KILLS):
            folder = scratch / f"{kind}{turn}"
            with rh.Session(folder, cores=RANKS) as session:
                submitted = time.monotonic()
                task = rh.Task(function=_work, ranks=RANKS, runtime=runtime, retries=1)
                started, again = session.submit(task, str(folder / "killed"), kind).result()[0]
            starts.append(started - submitted)
            recoveries.append(again - float((folder / "killed").read_text()))
        figures[f"seconds to start, {kind}"], figures[f"seconds from the kill, {kind}"] = starts, recoveries
        figures[f"ms beyond the start, {kind}"] = [1000 * (b - a) for a, b in zip(starts, recoveries, strict=True)]
    return figures


def _work(note: str, kind: str) -> tuple[float, float]:
    """Gives when each attempt had its state, and had got through a collective."""
    import numpy as np

    here = rh.context()
    if kind == "torch":
        import torch.distributed as dist

        dist.init_process_group()
    barrier = dist.barrier if kind == "torch" else here.comm.Barrier
    if found := here.checkpoint.restore():
        started, state = found[1]
        check(ELEMENTS, state.sum())
        barrier()
        return started, time.monotonic()
    barrier()
    here.checkpoint.save(1, (time.monotonic(), np.ones(ELEMENTS)))
    barrier()
    if here.rank == RANKS - 1:
        Path(note).write_text(str(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    barrier()
    raise AssertionError("the barrier has passed without a rank")
