"""The job's first start takes its own node down, after one task has finished and another has a checkpoint."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import rhapsody as rh
from support import until


def start():
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def work():
    checkpoint = rh.context().checkpoint
    if found := checkpoint.restore():
        return found
    checkpoint.save(5, "kept")
    checkpoint.wait()
    Path("saved").touch()
    time.sleep(1000)


with rh.Session() as s:
    finished, unfinished = s.submit(start).result(), s.submit(work)
    if not start():
        until(Path("saved").exists)
        subprocess.Popen(["cluster-node", sys.argv[1], os.environ["SLURMD_NODENAME"]])
    seen = {"start": start(), "finished": finished, "restored": unfinished.result()}
    seen["nodes"] = [node.name for node in s.allocation.nodes]
Path("seen.json").write_text(json.dumps(seen))
