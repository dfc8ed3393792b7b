"""LAMMPS, a model service and 5,000 functions at the same time. Each holder reports its own cores and times."""

import json
import os
import socket
import time
from pathlib import Path

import rhapsody as rh

MELT = "/usr/share/lammps/examples/melt/in.melt"
TIMED = """
start=$(date +%s.%N)
lmp -in in.melt || exit
echo "$(hostname) $(taskset -cp $$ | sed 's/.*: //') $start $(date +%s.%N)" > "span.$RHAPSODY_RANK"
"""


def span(start):
    return socket.gethostname(), sorted(os.sched_getaffinity(0)), start, time.time()


class Square:
    def __init__(self):
        self.start = time.time()

    def __call__(self, inputs):
        return [value * value for value in inputs]

    def span(self):
        return span(self.start)


def small(number):
    start = time.time()
    time.sleep(0.002)
    value = rh.context().service("square").call(number) if number % 10 == 0 else number * number
    return value, span(start)


with rh.Session("run") as s:
    model = s.start(rh.Service("square", model=Square))
    model.call(0)
    ranks = min(4, sum(node.cores for node in s.allocation.nodes) - 2)
    lammps = s.submit(rh.Task(shell=TIMED, inputs=[MELT], sandbox=True, ranks=ranks))
    smalls = [s.submit(small, number) for number in range(5000)]
    values, spans = zip(*(future.result() for future in smalls), strict=True)
    reports = [path.read_text().split() for path in lammps.result().workdir.glob("span.*")]
    seen = {
        "log": (lammps.result().workdir / "log.lammps").read_text(),
        "lammps": [(node, json.loads(f"[{cpus}]"), float(start), float(end)) for node, cpus, start, end in reports],
        "service": model.broadcast("span"),
        "functions": spans,
        "values": values,
    }
Path("seen.json").write_text(json.dumps(seen))
