"""What makes a run start quickly must not change what its tasks see."""

import os
import random
import resource
import signal
import subprocess
import sys
from importlib.metadata import entry_points
from pathlib import Path

import psutil
import pytest

import rhapsody as rh
from rhapsody import plugins
from rhapsody.runtimes.mpi import rank
from rhapsody.runtimes.mpi.families import MPICH, Finder
from support import is_gone, until


def with_fork_server():
    def workers():
        return [p.pid for p in psutil.Process().children(recursive=True) if "rhapsody.runtimes.worker_main" in argv(p)]

    def argv(process):
        try:
            return process.cmdline() if process.pid not in before else []
        except psutil.Error:
            return []

    before = {process.pid for process in psutil.Process().children(recursive=True)}
    session = rh.Session("run", cores=1)
    return session, until(workers)[0]


def surroundings():
    return {
        "environment": dict(os.environ),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "limits": resource.getrlimit(resource.RLIMIT_NOFILE),
        "signals": [str(signal.getsignal(number)).partition(" of ")[0] for number in sorted(signal.valid_signals())],
        "leads a session": os.getsid(0) == os.getpid(),
        "input": sys.stdin.read(),
        "argv": sys.argv,
        "path": sys.path,
        "main": sys.modules["__main__"].__spec__.name,
    }


def test_a_forked_worker_is_like_one_that_starts_anew_when_the_server_has_died():
    session, server = with_fork_server()
    with session:
        forked = session.submit(surroundings).result()
        assert psutil.Process(session.submit(os.getpid).result()).cmdline()[4] == "", "it had to start anew"
        os.kill(server, signal.SIGKILL)
        assert session.submit(os._exit, 3).exception().returncode == 3
        assert session.submit(surroundings).result() == forked
        assert psutil.Process(session.submit(os.getpid).result()).cmdline()[4]


def test_forked_workers_share_no_random_numbers_and_no_variables():
    def draw():
        return random.random(), os.environ["OMP_NUM_THREADS"], os.environ.get("UCX_TLS")

    with rh.Session("run", cores=2) as session:
        first = session.submit(rh.Task(function=draw, cores=2, env={"UCX_TLS": "self"})).result()
        second = session.submit(draw).result()
    assert first[0] != second[0] and (first[1:], second[1:]) == (("2", "self"), ("1", None))


def test_the_first_task_gets_variables_that_only_a_new_interpreter_reads():
    with rh.Session("run", cores=1) as session:
        task = rh.Task(function=lambda: sys.flags.hash_randomization, env={"PYTHONHASHSEED": "0"})
        assert session.submit(task).result() == 0


def test_the_fork_server_ends_with_the_run():
    session, server = with_fork_server()
    session.shutdown()
    assert is_gone(server)


def test_a_ranks_wrapper_starts_without_the_slow_modules():
    python, *options, start, folder = rank.wrapper()
    argv = [python, *options, start.replace("rank.main()", "print(*sys.modules)"), folder]
    loaded = set(subprocess.check_output(argv, text=True).split())
    assert rank.__name__ in loaded and not {"typing", "re", "enum", "site", "threading"} & loaded


def test_a_node_asks_a_launcher_once_what_it_is():
    Path("launcher").write_text("#!/bin/sh\necho asked >>questions; echo HYDRA\n")
    Path("launcher").chmod(0o755)
    assert [Finder({}, ".").of_launcher("./launcher") for _ in range(3)] == [MPICH] * 3
    assert Path("questions").read_text() == "asked\n"


def test_the_controller_does_not_wait_for_the_scripts_slow_imports():
    script = "import sys; from rhapsody import Session; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"msgspec", "cloudpickle", "dataclasses", "importlib.metadata"} & set(loaded)


@pytest.mark.parametrize("kind", ["runtimes", "policies"])
def test_our_own_entry_points_are_read_as_importlib_reads_them(kind):
    group = f"rhapsody.{kind}"
    expected = {(group, e.name): e.value for e in entry_points(group=group) if e.dist.name == "rhapsody-hpc"}
    assert expected and expected.items() <= plugins._own().items()


def test_a_command_is_found_on_its_own_path_and_starts_with_default_signals(s):
    for folder in ("shadow/tool", "bin"):
        Path(folder).mkdir(parents=True)
    Path("bin/tool").write_text(f"#!/bin/sh\nPATH={os.defpath}; yes | head -1; ls /proc/self/fd\n")
    Path("bin/tool").chmod(0o755)
    done = s.submit(rh.Task(command=["tool"], env={"PATH": "shadow:bin"})).result()
    assert (done.stdout.split(), done.stderr) == (["y", "0", "1", "2", "3"], "")
