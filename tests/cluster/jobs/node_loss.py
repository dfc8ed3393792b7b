"""A node dies under a function, an MPI function and a replica."""

import json
import socket
import subprocess
from pathlib import Path

import rhapsody as rh
from support import hold, started


class Located:
    def __call__(self, inputs):
        if inputs == ["stall"] and socket.gethostname() == "n03":
            hold("replica")
        return inputs

    def host(self):
        return socket.gethostname()


def work(name):
    context = rh.context()
    if name == "gang" or context.node != "n02":
        hold(f"{name}{context.rank}")
    else:  # a caller on neither the script's node nor the dying one
        Path(f"{name}{context.rank}.started").write_text("0")
        while not Path("replica.started").exists():
            assert context.service("located").call("stall") == "stall"
    return context.node, context.attempt


with rh.Session("run") as s:
    model = s.start(rh.Service("located", model=Located, cores=0, replicas=3))
    before = model.broadcast("host")
    gang = s.submit(rh.Task(function=work, ranks=3, ranks_per_node=1), "gang")
    functions = [s.submit(work, f"function{number}-") for number in range(3)]
    gates = [f"gang{rank}" for rank in range(3)] + [f"function{number}-0" for number in range(3)]
    for gate in [*gates, "replica"]:
        started(gate)
    subprocess.run(["cluster-node", "kill", "n03"], check=True)
    answers = list(model.map(range(2000)))
    error = gang.exception()
    for gate in gates:
        Path(gate).touch()
    seen = {
        "before": before,
        "after": model.broadcast("host"),
        "answers": answers == list(range(2000)),
        "gang": [error.reason, str(error)],
        "functions": [future.result() for future in functions],
        "mpi": s.submit(rh.Task(function=lambda: rh.context().comm.allreduce(1), ranks=4)).result(),
    }
Path("seen.json").write_text(json.dumps(seen))
