"""Work that never ends by itself, on two nodes. It writes `busy` when all of it runs."""

import os
import sys
import time
from pathlib import Path

import rhapsody as rh
from support import ROOT, until


def heed():
    here = rh.context()
    while not here.stopping:
        Path(f"heed{here.rank}.started").touch()
        time.sleep(0.1)
    Path(f"heed{here.rank}.saved").write_text(f"{here.node} {time.time()}")


def program(name, **how):
    restart = rh.Restart(when=f"{name}*.saved", args="--from {file}", **how)
    return rh.Task(command=[ROOT / "tests/bin/saver", name], ranks=2, ranks_per_node=1, restart=restart, estimate=9000)


with rh.Session("run") as s:
    if "serving" in sys.argv:
        s.start(rh.Service("echo", model=type("Echo", (), {"__call__": lambda _, xs: xs}), cores=0)).call(1)
    held = s.submit(rh.Task(shell="touch wasted", estimate="1 h"))
    s.submit(rh.Task(function=heed, ranks=2, ranks_per_node=1))
    s.submit(program("told", signal="TERM"))
    s.submit(program("filed", stop_file="filed.stop"))
    s.submit(rh.Task(command=["sleep", 600]))
    until(lambda: len(list(Path().glob("*.started"))) == 6)
    Path("why").write_text(held.why())
    Path("busy").write_text(os.environ["SLURM_JOB_ID"])
