"""executorlib, with a block allocation: otherwise it starts a process for each task."""

from pathlib import Path

import timing
from executorlib import SingleNodeExecutor
from workloads import WORKERS


def noop(scratch: Path) -> list[float]:
    with SingleNodeExecutor(max_workers=WORKERS, block_allocation=True, hostname_localhost=True) as executor:
        return timing.executor_rates(executor)
