"""Ranks on three nodes that never wait for each other. Each tells the longest gap in its own clock."""

import json
import sys
import time
from pathlib import Path

import rhapsody as rh
from rhapsody.policies import PowerBudget
from support import until

HIGH = PowerBudget("1 MW", core_watts=10)


def longest_gap(kind):
    here, last, gap = rh.context(), time.monotonic(), 0.0
    Path(f"{kind}.{here.rank}").touch()
    while not Path(f"{kind}.over").exists():
        time.sleep(0.05)
        gap, last = max(gap, time.monotonic() - last), time.monotonic()
    Path(f"gap.{kind}.{here.rank}").write_text(json.dumps([here.node, max(gap, time.monotonic() - last)]))


if sys.argv[1:]:
    longest_gap("command")
    sys.exit()

with rh.Session(policies=[HIGH]) as s:
    size = {"ranks": 3, "ranks_per_node": 1}
    s.submit(rh.Task(function=longest_gap, **size), "function")
    s.submit(rh.Task(command=[sys.executable, __file__, "rank"], **size))
    until(lambda: len([*Path().glob("function.?"), *Path().glob("command.?")]) == 6)
    s.set_policy(PowerBudget({0: 1, "1 h": "1 MW"}))
    time.sleep(5)
    s.set_policy(HIGH)
    for kind in ("function", "command"):
        Path(f"{kind}.over").touch()
