"""The two fault-tolerant examples each lose a node, while nothing reaches storage. Then they run undisturbed."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import rhapsody as rh
from rhapsody.policies import Watchdog
from support import ROOT, until

sys.path.insert(0, str(ROOT / "examples/fault_tolerant"))
from stencil import solve
from train import train


def held_at(step, function, steps):
    """Runs the example. Its first attempt's first rank says where it is after that step, and all wait for ever."""
    here = rh.context()
    beat = here.heartbeat

    def heartbeat(progress):
        beat(progress)
        if progress == 1 or here.attempt > 1:
            Path(f"{function.__name__}.{here.attempt}.{here.rank}").write_text(f"{here.node} {os.getpid()}")
        if progress == step and here.attempt == 1:
            Path(f"{function.__name__}.held").touch()
            while True:
                beat(progress)
                time.sleep(0.1)

    here.heartbeat = heartbeat
    return function(steps), here.size


def where(name, attempt):
    return [path.read_text().split() for path in sorted(Path().glob(f"{name}.{attempt}.*"))]


def on(node, line):
    step = ["srun", "--overlap", "--quiet", "-N1", "-n1", "-w", node, "sh", "-c", line]
    return subprocess.run(step, capture_output=True, text=True, check=True).stdout


Path("run").mkdir()
Path("run/checkpoints").touch()  # no folder can be made in it
with rh.Session("run", policies=[Watchdog(60)]) as s:
    # Each node has two cores. The first is kept full, so that rank 0 of both tasks is on the node that dies.
    s.start(
        rh.Service(
            "ballast", command=[sys.executable, "-m", "http.server", "{port}", "-b", "{host}"], ready="/", cores=2
        )
    )
    tasks = {"solve": solve.options(ranks=(1, 2), ranks_per_node=1), "train": train.options(ranks_per_node=1)}
    training = s.submit(tasks["train"].options(function=held_at, retries=0), 50, train.function, 80)
    solving = s.submit(tasks["solve"].options(function=held_at, retries=0), 500, solve.function, 800)
    until(lambda: Path("solve.held").exists() and Path("train.held").exists(), 200)
    victim = where("train", 1)[0][0]
    time.sleep(1)
    began = time.monotonic()
    subprocess.run(["cluster-node", sys.argv[1], victim], check=True)
    until(lambda: where("solve", 2))
    seen = {
        "victim": victim,
        "seconds": time.monotonic() - began,
        "before": {name: where(name, 1) for name in tasks},
        "disturbed": {"solve": solving.result(), "train": training.result()},
        "after": {name: where(name, 2) for name in tasks},
    }
    survivors = [rank for ranks in seen["before"].values() for rank in ranks if rank[0] != victim]
    seen["orphans"] = [on(node, f"test ! -d /proc/{pid} || echo {pid}") for node, pid in survivors]
    Path("run/checkpoints").unlink()
    undisturbed = {"train": s.submit(tasks["train"], 80), "solve": s.submit(solve.options(ranks=1), 800)}
    seen["undisturbed"] = {name: future.result() for name, future in undisturbed.items()}
Path("seen.json").write_text(json.dumps(seen))
