"""Processes that compute, under a budget that is halved in mid-run. tests/bin/rapl follows what the kernel runs."""

import os
import random
import subprocess
import sys
import time
from itertools import pairwise
from pathlib import Path

from lineup import ROOT

import rhapsody as rh
from rhapsody.policies import PowerBudget

CORES, IDLE, BUDGET, PHASE_SECONDS = 8, 40, 300, 40
WATTS = {"light": 20, "medium": 35, "heavy": 60}


def halved(scratch: Path) -> dict[str, list[float]]:
    os.environ["RHAPSODY_SYSFS"] = sysfs = str(scratch / "sys")
    counter = subprocess.Popen([sys.executable, ROOT / "tests/bin/rapl", sysfs, str(IDLE)])
    time.sleep(1)
    rng = random.Random(0)
    with rh.Session(scratch / "run", cores=CORES, policies=[PowerBudget(BUDGET)]) as session:
        began, futures = time.time(), []
        for _ in range(300):
            name = rng.choice(list(WATTS))
            # Nice, or eight of them on two real cores would hold up the stand-in for the hardware.
            loop = f"for ((i = 0; i < {rng.randrange(500_000, 1_500_000)}; i++)); do :; done"
            task = rh.Task(command=["nice", "-19", "bash", "-c", loop], name=name, env={"BUSY_WATTS": str(WATTS[name])})
            futures.append(session.submit(task))
        time.sleep(PHASE_SECONDS)
        change = time.time()
        session.set_policy(PowerBudget(BUDGET / 2))
        time.sleep(PHASE_SECONDS)
        end = time.time()
        for future in reversed(futures):
            future.terminate()
    counter.terminate()
    looks = [tuple(map(float, line.split())) for line in Path(sysfs, "truth").read_text().splitlines()[:-1]]
    back = next(at for at, watts in looks if at > change and watts <= BUDGET / 2)
    spans = [
        (later - at, watts / (BUDGET if at < change else BUDGET / 2))
        for (at, watts), (later, _) in pairwise(looks)
        if began < at < change or back <= at < end
    ]
    whole = sum(seconds for seconds, _ in spans)
    return {
        "ms until it is back under": [1000 * (back - change)],
        "% of the other time over budget": [100 * sum(seconds for seconds, share in spans if share > 1) / whole],
        "% of the budget used": [100 * sum(seconds * share for seconds, share in spans) / whole],
    }
