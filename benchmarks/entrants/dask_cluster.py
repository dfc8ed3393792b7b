"""Dask's distributed scheduler, with a process for each worker."""

from pathlib import Path

import dask
import timing
from distributed import Client
from workloads import WORKERS, echo

SETTINGS = {
    "distributed.scheduler.worker-saturation": "inf",  # sends tasks ahead
    "distributed.scheduler.work-stealing": False,
    "distributed.worker.profile.enabled": False,
}


def noop(scratch: Path) -> list[float]:
    with (
        dask.config.set(SETTINGS, temporary_directory=str(scratch)),
        Client(n_workers=WORKERS, threads_per_worker=1, dashboard_address=None) as client,
    ):
        return timing.burst_rates(lambda inputs: client.gather(client.map(echo, inputs, pure=False)))
