"""`setup`, with real Lmod and a second virtual environment."""

import os
import resource
from pathlib import Path

import pytest

import rhapsody as rh
from software import executable, install_greeter, launch_failure, make_venv, packages, whose
from support import is_gone, need_torch, until


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    use = install_greeter(tmp_path_factory.mktemp("site"))
    return lambda version: [use, f"module load greeter/{version}"]


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    return tmp_path_factory.mktemp("venv")


@pytest.fixture(scope="module")
def activate(venv):
    return make_venv(venv)


class Model:
    def __call__(self, inputs):
        return [(whose(), os.getpid()) for _ in inputs]


def variable(name):
    return os.environ.get(name)


def test_every_kind_of_task_gets_the_module_from_one_evaluation(s, load):
    setup = [*load(1), "echo evaluated >>count"]
    command, shell = rh.Task(command="greet", setup=setup), rh.Task(shell='greet "$GREETER"', setup=setup)
    function = rh.Task(function=variable, setup=setup)
    commands = [s.submit(command, number) for number in range(20)]
    assert [future.result().stdout for future in commands] == [f"hello 1 {number}\n" for number in range(20)]
    assert s.submit(shell).result().stdout == "hello 1 1\n"
    assert s.submit(function, "GREETER").result() == "1"
    assert s.submit(command.options(ranks=2)).result().stdout == "hello 1\n" * 2
    assert s.submit(function.options(ranks=2), "GREETER").result() == ["1", "1"]
    assert Path("count").read_text() == "evaluated\n"


def test_a_warm_worker_serves_only_its_own_setup(s, load):
    look = rh.Task(function=lambda: (variable("GREETER"), os.getpid()))
    tasks = [look.options(setup=load(1)), look.options(setup=load(2)), look]
    seen = [s.submit(task).result() for task in tasks for _ in range(2)]
    assert [version for version, _ in seen] == ["1", "1", "2", "2", None, None]
    assert seen[::2] == seen[1::2]
    shell = rh.Task(shell='echo "$GREETER"')
    futures = [s.submit(shell.options(setup=task.setup)) for task in tasks * 5]
    assert [future.result().stdout for future in futures] == ["1\n", "2\n", "\n"] * 5


def test_functions_and_ranks_run_in_the_second_python(s, venv, activate):
    assert s.submit(rh.Task(function=whose, setup=activate)).result() == (str(venv), "mint")
    ranks = rh.Task(function=lambda: (whose(), rh.context().comm.allreduce(1)), setup=activate, ranks=2)
    assert s.submit(ranks).result() == [((str(venv), "mint"), 2)] * 2
    with pytest.raises(ModuleNotFoundError, match="flavour"):
        s.submit(whose).result()


def test_the_second_pythons_packages_win_over_the_scripts(s, tmp_path):
    activate = make_venv(tmp_path / "venv")
    for name in ("hypothesis", "rhapsody"):
        (packages(tmp_path / "venv") / f"{name}.py").write_text("OWN = True\n")
    own = rh.Task(function=lambda name: hasattr(__import__(name), "OWN"), setup=activate)
    assert [s.submit(own, name).result() for name in ("hypothesis", "rhapsody")] == [True, False]


def test_torch_ranks_run_in_the_second_python_and_keep_their_wiring(s, venv, activate):
    def total():
        import torch.distributed as dist

        dist.init_process_group()
        return whose(), dist.get_rank(), dist.get_world_size()

    need_torch()
    task = rh.Task(function=total, ranks=2, runtime="torch", setup=[activate, "export RANK=7 MASTER_PORT=1"])
    assert s.submit(task).result() == [((str(venv), "mint"), rank, 2) for rank in range(2)]
    shell = task.options(function=None, shell='echo "$RANK $VIRTUAL_ENV"')
    assert sorted(s.submit(shell).result().stdout.splitlines()) == [f"0 {venv}", f"1 {venv}"]


def test_a_model_runs_in_the_second_python(s, venv, activate):
    model = s.start(rh.Service("model", model=Model, setup=activate))
    found, pid = model.call(0)
    model.stop()
    assert found == (str(venv), "mint")
    until(lambda: is_gone(pid))


@pytest.mark.parametrize("engine", ["dask", "ray"])
def test_a_pool_runs_in_the_second_python(s, venv, activate, engine):
    pool = s.start(rh.Service(engine, runtime=engine, setup=activate))
    try:
        assert s.submit(rh.Task(function=whose, runtime=engine)).result() == (str(venv), "mint")
    finally:
        pool.stop()


@pytest.mark.parametrize("field", ["setup", "container", "stage"])
def test_a_task_in_a_pool_cannot_bring_its_own(s, field):
    with pytest.raises(rh.SpecError, match="Give it to the pool"):
        s.submit(rh.Task(function=int, runtime="pool", **{field: "x"}))


def test_the_grant_and_env_win_over_setup_but_it_may_extend_a_path(s):
    setup = "export OMP_NUM_THREADS=64 CUDA_VISIBLE_DEVICES=3 A=setup B=more:$B C=$'$(x)\\n\"y'; unset HOME"
    task = rh.Task(function=lambda: dict(os.environ), setup=setup, env={"A": "env", "B": "env"})
    env = s.submit(task).result()
    names = ("OMP_NUM_THREADS", "CUDA_VISIBLE_DEVICES", "A", "B", "C", "HOME")
    assert [env.get(name) for name in names] == ["1", "", "env", "more:env", '$(x)\n"y', None]


def test_limits_carry_over_and_stay_with_their_task(s):
    shell = rh.Task(shell="ulimit -s; ulimit -n", setup="ulimit -S -s 12345 -n 321")
    assert s.submit(shell).result().stdout == "12345\n321\n"
    assert sorted(s.submit(shell.options(ranks=2)).result().stdout.split()) == ["12345", "12345", "321", "321"]
    function = rh.Task(function=resource.getrlimit, setup=shell.setup)
    assert s.submit(function, resource.RLIMIT_NOFILE).result()[0] == 321
    assert "12345" not in s.submit(shell.options(setup=())).result().stdout


@pytest.mark.parametrize("fields", [{}, {"ranks": 2}, {"setup": "ulimit -S -n 321"}], ids=["alone", "ranks", "limits"])
def test_an_executable_that_setup_does_not_bring_is_named(s, load, fields):
    task = rh.Task(command="gret", setup=load(1)).options(**fields)
    assert "no executable 'gret' on PATH" in launch_failure(s.submit(task))


def test_a_failed_line_is_named_with_its_output(s, load):
    message = launch_failure(s.submit(rh.Task(function=int, setup=[*load(3), "touch reached"])))
    assert "'module load greeter/3'" in message and "unknown" in message
    assert not Path("reached").exists()
    assert "left the shell" in launch_failure(s.submit(rh.Task(command="true", setup="exit 0")))
    service = s.start(rh.Service("broken", model=Model, setup="source missing.sh", restarts=0))
    with pytest.raises(rh.ServiceUnavailable, match=r"missing\.sh: No such file"):
        service.call(0)


def test_a_retry_evaluates_a_failed_setup_again(s):
    flaky = "[ -e tried ] || { touch tried; false; }"
    assert s.submit(rh.Task(function=int, setup=flaky, retries=1)).result() == 0


def test_a_setup_that_hangs_is_ended_and_not_waited_for_again(s):
    task = rh.Task(command="true", setup="sleep 600 & echo $! >>pids; wait", env={"RHAPSODY_SETUP_TIMEOUT": "0.5"})
    for _ in range(2):
        assert "did not end within 0.5 s" in launch_failure(s.submit(task))
    until(lambda: is_gone(int(Path("pids").read_text())))


def test_a_python_of_another_version_is_refused_for_functions_only(s, tmp_path):
    executable(tmp_path / "old/python3", "#!/bin/sh\necho version 3.6.\n")
    setup = "PATH=$PWD/old:$PATH"
    assert "is Python 3.6, but the script runs on" in launch_failure(s.submit(rh.Task(function=int, setup=setup)))
    assert s.submit(rh.Task(command="python3", setup=setup)).result().stdout == "version 3.6.\n"
