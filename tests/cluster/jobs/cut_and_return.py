"""A node is cut off under a task that keeps saving, and comes back. Another node fails each task that it gets."""

import json
import subprocess
import time
from pathlib import Path

import rhapsody as rh
from rhapsody.policies import Watchdog
from support import hold, started, until


def fussy(number):
    time.sleep(0.05)
    if rh.context().node == "n02":
        raise OSError("a bad disk")
    return rh.context().attempt


def saver():
    here = rh.context()
    step, _ = here.checkpoint.restore() or (0, None)
    while not Path("enough").exists():
        here.checkpoint.save(step := step + 1, {"attempt": here.attempt})
        with open("writes", "a") as writes:
            print(here.attempt, here.node, step, file=writes)
        time.sleep(0.05)
    here.checkpoint.wait()
    return here.checkpoint.restore()


with rh.Session("run", policies=[Watchdog(60)]) as s:
    attempts = [future.result() for future in [s.submit(rh.Task(function=fussy, retries=1), n) for n in range(100)]]
    seen = {"retried": attempts.count(2), "later": [f.result() for f in [s.submit(fussy, n) for n in range(20)]]}
    seen["wide"] = s.submit(rh.Task(function=lambda: rh.context().node, ranks=3, ranks_per_node=1)).result()
    until(
        lambda: (
            "n02"
            not in {f.result() for f in [s.submit(lambda: (time.sleep(0.2), rh.context().node)[1]) for _ in range(6)]}
        )
    )

    holders = {}
    for number in range(2):  # one on each trusted node
        holders[number] = s.submit(
            rh.Task(function=lambda gate: (Path(f"{gate}.node").write_text(rh.context().node), hold(gate)), cores=2),
            f"gate{number}",
        )
        started(f"gate{number}")
    free = next(number for number in holders if Path(f"gate{number}.node").read_text() == "n03")
    Path(f"gate{free}").touch()
    saving = s.submit(saver)
    until(lambda: Path("writes").exists() and len(Path("writes").read_text().splitlines()) > 10)
    Path(f"gate{1 - free}").touch()
    began = time.monotonic()
    subprocess.run(["cluster-node", "cut", "n03"], check=True)
    until(lambda: "\n2 " in Path("writes").read_text())
    seen["seconds"] = time.monotonic() - began
    subprocess.run(["cluster-node", "restore", "n03"], check=True)
    time.sleep(4)
    Path("enough").touch()
    seen["last"] = saving.result()
Path("seen.json").write_text(json.dumps(seen))
