"""More launches than the site allows at once, of commands and of gangs that cannot stand in for each other."""

import threading
import time
from contextlib import suppress

import psutil

import rhapsody as rh
from support import hold, save_results, started

counts = []


def count_sruns():
    while True:
        with suppress(psutil.Error):
            sruns = [process for process in psutil.Process().children(recursive=True) if process.name() == "srun"]
            # Each srun forks a helper.
            counts.append(sum(process.parent() not in sruns for process in sruns))
        time.sleep(0.05)


def why():
    holders = [s.submit(rh.Task(function=hold, ranks=1), gate) for gate in "ab"]
    started("a"), started("b")
    third = s.submit(rh.Task(command=["true"], ranks=1))
    said = third.why()
    s.submit(rh.Task(shell="touch a b"))
    for future in (*holders, third):
        future.result()
    return said


def most_at_once():
    gangs = [s.submit(rh.Task(function=time.sleep, ranks=1, env={"KIND": kind}), 0.2) for kind in "xyz"]
    for future in gangs + [s.submit(rh.Task(command=["sleep", 0.3], ranks=1)) for _ in range(3)]:
        future.result()
    return max(counts)


threading.Thread(target=count_sruns, daemon=True).start()
with rh.Session("run") as s:
    save_results(why, most_at_once)
