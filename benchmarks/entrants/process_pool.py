"""The standard library's ProcessPoolExecutor."""

from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import timing
from workloads import WORKERS


def noop(scratch: Path) -> list[float]:
    with ProcessPoolExecutor(WORKERS) as pool:
        return timing.executor_rates(pool)
