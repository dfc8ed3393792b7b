"""`rhapsody simulate` on a log of 1,000,000 tasks and 10,000 nodes, beside the live no-op race."""

import json
import random
import subprocess
import sys
from pathlib import Path
from time import perf_counter

from entrants.rhapsody_hpc import noop
from workloads import check

TASKS, NODES, CORES = 1_000_000, 10_000, 16


def vast(scratch: Path) -> dict[str, list[float]]:
    """No two end at the same moment, so each takes a decision of its own."""
    rng, log = random.Random(0), scratch / "tasks.swf"
    log.write_text("".join(f"{n} 0 -1 {rng.uniform(30, 90):.6f} 1 -1 -1 1 100 -1 1 1\n" for n in range(TASKS)))
    live = noop(scratch / "before")
    size, began = ["--nodes", str(NODES), "--cores", str(CORES)], perf_counter()
    printed = subprocess.check_output([sys.executable, "-m", "rhapsody", "simulate", log, *size, "--json"])
    seconds = perf_counter() - began
    check(TASKS, json.loads(printed)["tasks"])
    return {"simulated tasks a second": [TASKS / seconds], "live no-ops a second": live + noop(scratch / "after")}
