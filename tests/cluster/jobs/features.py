"""Many small experiments in one job. Each function's result, or error, is saved under its name."""

import os
import signal
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import rhapsody as rh
from software import install_greeter, make_venv, whose
from support import MELT, cli, hold, is_gone, save_results, started, until


def where():
    return rh.context().node, socket.gethostname(), sorted(os.sched_getaffinity(0)), os.environ["CUDA_VISIBLE_DEVICES"]


def on_every_core(function, *args):
    """Runs it once on each core, by making the tasks wait for each other."""
    meeting = Path(f"meeting-{time.time_ns()}")
    meeting.mkdir()

    def meet(number):
        (meeting / str(number)).touch()
        until(lambda: len(os.listdir(meeting)) == cores)
        return function(*args)

    cores = sum(node.cores for node in s.allocation.nodes)
    return [s.submit(meet, number) for number in range(cores)]


class Located:
    def __call__(self, inputs):
        return [(value, socket.gethostname(), os.getpid()) for value in inputs]

    def host(self):
        return socket.gethostname()

    def process(self):
        return socket.gethostname(), os.getpid()


def nodes():
    return [(node.name, node.cores, node.gpus) for node in s.allocation.nodes]


def functions_everywhere():
    return sorted(future.result() for future in on_every_core(where))


def children_everywhere():
    """The parents hold every core, so their children run on lent ones."""

    def parent():
        wide = rh.context().submit(rh.task(lambda: rh.context().node, ranks=3, ranks_per_node=1))
        return sorted(wide.result()), len(rh.context().submit(bytes, 1_000_000).result()), len(where()[2])

    return [future.result() for future in on_every_core(parent)]


def remote_output():
    futures = on_every_core(lambda: print("from", socket.gethostname()))
    return sorted(future.result() or cli("logs", s.run_dir, future.id).stdout for future in futures)


def large_values():
    array = s.submit(np.arange, 4_000_000)
    sums = [s.submit(np.sum, future) for future in on_every_core(np.ones, 1_000_000)]
    return [int(future.result()) for future in (s.submit(np.max, array), *sums)]


def mpi_function():
    task = rh.Task(function=lambda: (*where(), rh.context().comm.allreduce(1), os.getpid()), ranks=6, gpus=1)
    return [s.submit(task).result() for _ in range(2)]


def one_rank_per_node():
    return s.submit(rh.Task(function=where, ranks=3, ranks_per_node=1, cores=2)).result()


def mpi_command():
    world = "from mpi4py import MPI; w = MPI.COMM_WORLD; w.rank or print(w.size)"
    return s.submit(rh.Task(command=[sys.executable, "-c", world], ranks=5, env={"PATH": "/nowhere"})).result().stdout


def lammps():
    task = rh.Task(command=["lmp", "-in", "in.melt"], inputs=[MELT], sandbox=True)
    across = task.options(ranks=2, ranks_per_node=1)
    futures = [s.submit(across), s.submit(across.options(mpi="pmix")), s.submit(task)]
    return [future.result().stdout for future in futures]


def failed_rank():
    s.submit(rh.Task(shell="[ $RHAPSODY_RANK = 5 ] && exit 7; sleep 600", ranks=6)).result()


def raising_rank():
    s.submit(rh.Task(function=lambda: 1 / (5 - rh.context().rank) and rh.context().comm.Barrier(), ranks=6)).result()


def terminated_ranks():
    running = s.submit(rh.Task(function=lambda: hold(f"gate{rh.context().rank}"), ranks=6))
    pids = [started(f"gate{rank}") for rank in range(6)]
    assert running.terminate()
    return [future.result() for future in on_every_core(lambda: [pid for pid in pids if is_a_rank(pid)])]


def is_a_rank(pid):
    return not is_gone(pid) and "gang_main" in Path(f"/proc/{pid}/cmdline").read_text()


def too_wide():
    s.submit(rh.Task(command="true", cores=3))


def service_everywhere():
    model = s.start(rh.Service("located", model=Located, cores=0, replicas=2))
    hosts = sorted(model.broadcast("host"))
    by_name = rh.Task(function=lambda: rh.context().service("located").call(rh.context().rank)[0], ranks=6)
    seen = {
        "hosts": hosts,
        "tasks": [future.result()[0] for future in on_every_core(model.call, "x")],
        "ranks": s.submit(by_name).result(),
        "steered": [future.result() for future in on_every_core(lambda: model.replicas)],
        "used": sorted({host for _, host, _ in model.map(range(3000))}),
        "large": float(model.call(np.ones(3_000_000))[0].sum() + model.call(np.ones(3_000_000))[0].sum()),
    }
    pids = dict(model.broadcast("process"))
    calls = [model.submit(number) for number in range(5000)]
    for future in on_every_core(lambda: socket.gethostname() == hosts[1] and kill(pids[hosts[1]])):
        future.result()
    seen["after_a_death"] = [future.result()[0] for future in calls] == list(range(5000))
    seen["restarted"] = until(lambda: len(set(model.broadcast("host"))) == 2)
    model.stop()
    return seen


def environments():
    def look():
        copy = Path(os.environ["RHAPSODY_SCRATCH"], "data")
        return socket.gethostname(), os.environ["SET_UP_ON"], whose()[1], copy.read_text(), copy.parts[1:3]

    Path("data").write_text("staged")
    note = "export SET_UP_ON=$(hostname); hostname >>evaluations; [ $SET_UP_ON != n01 ] || export ONLY_FIRST=1"
    setup = [install_greeter(Path.cwd() / "site"), "module load greeter/2", make_venv(Path.cwd() / "venv"), note]
    function = rh.Task(function=look, setup=setup, stage="data", ranks=6)
    shell = function.options(function=None, shell='greet $SET_UP_ON $ONLY_FIRST $(cat "$RHAPSODY_SCRATCH/data")')
    seen = {"ranks": sorted(s.submit(function).result()), "shell": sorted(s.submit(shell).result().stdout.splitlines())}
    with_a_node_each = [s.submit(function.options(function=met, ranks=None, cores=2), look) for _ in range(3)]
    seen["alone"] = sorted(future.result() for future in with_a_node_each)
    return seen | {"evaluations": sorted(Path("evaluations").read_text().split())}


def met(function):
    Path(f"met-{socket.gethostname()}").touch()
    until(lambda: len(list(Path().glob("met-*"))) == 3)
    return function()


def setup_that_fails_on_one_node():
    s.submit(rh.Task(command="sleep 600", ranks=6, setup="echo no licence; [ $(hostname) != n03 ]")).result()


def kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


with rh.Session("run") as s:
    save_results(
        *(nodes, functions_everywhere, remote_output, large_values, mpi_function, one_rank_per_node, mpi_command),
        *(lammps, failed_rank, raising_rank, terminated_ranks, too_wide, children_everywhere, service_everywhere),
        *(environments, setup_that_fails_on_one_node),
    )
