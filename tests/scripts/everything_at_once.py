"""Keeps every kind of process of a run alive until it is killed. Writes the file `up` when all are."""

import os
import sys
import time
from pathlib import Path

import rhapsody as rh


class Echo:
    def __call__(self, inputs):
        return inputs


def linger(name):
    Path(f"{name}{rh.context().rank}.started").touch()
    time.sleep(600)


def own_mpi_world():
    from mpi4py import MPI

    return MPI.COMM_WORLD.size


with rh.Session("run") as s:
    nodes = len(s.allocation.nodes)
    spread = {"ranks": max(2, nodes), "ranks_per_node": 1 if nodes > 1 else 2}
    s.start(rh.Service("echo", model=Echo, cores=0, replicas=nodes)).broadcast("__call__", [])
    server = [sys.executable, Path(__file__).with_name("mock_server.py"), "--port", "{port}"]
    s.start(rh.Service("server", command=server, cores=0, **spread)).call({})
    s.store.put("large", bytes(1 << 20))
    if os.environ.get("WITH_POOLS"):
        for engine in ("dask", "ray"):
            s.start(rh.Service(engine, runtime=engine, cores=0))
        for future in [s.submit(rh.Task(function=os.getpid, runtime=engine)) for engine in ("dask", "ray")]:
            future.result()
    s.submit(own_mpi_world).result()
    s.submit(rh.Task(function=linger, stage=__file__, **spread), "rank")
    s.submit(linger, "function")
    s.submit(rh.Task(shell="setsid sleep 600 & touch shell.started; sleep 600"))
    script = (
        "units lj\nregion b block 0 9 0 9 0 9\ncreate_box 1 b\nmass 1 1\nshell touch lammps.started\nrun 2000000000"
    )
    Path("in.idle").write_text(script + "\n")
    if with_lammps := os.environ.get("WITH_LAMMPS"):
        s.submit(rh.Task(command=["lmp", "-in", "in.idle", "-log", "none"], **spread))
    while len(list(Path().glob("*.started"))) < spread["ranks"] + 2 + bool(with_lammps):
        time.sleep(0.05)
    if not (fork := os.fork()):  # as a data loader of the script's own would
        time.sleep(600)
        os._exit(0)
    Path("pids").write_text(f"{os.getpid()} {fork}")
    os.rename("pids", "up")
