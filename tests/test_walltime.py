"""Scripts whose job ends, or that get a signal. Slurm's own signals are in cluster/test_walltime_job.py."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rhapsody.journal.history import read_history
from support import ROOT, cli, is_gone, status, until

PRELUDE = """
import asyncio, os, signal, sys, threading, time
from pathlib import Path
import rhapsody as rh

def heed(name="heed"):
    while not rh.context().stopping:
        Path(f"{name}{rh.context().rank}.started").touch()
        time.sleep(0.02)
    time.sleep(0.3)
    Path(f"{name}{rh.context().rank}.saved").touch()
    return "half done"

def program(name, ranks=None, **how):
    restart = rh.Restart(when=f"{name}*.saved", args="--from {file}", **how)
    return rh.Task(command=[SAVER, name], ranks=ranks, restart=restart, stdout=f"{name}.out")
"""
FOREVER = 3600


@pytest.fixture
def start():
    """Starts a script, in a job that has `left` of `limit` seconds to go if these are given."""
    processes = []

    def start(text, *, left=None, limit=60, env=None, through=()):
        Path("script.py").write_text(f"SAVER = {str(ROOT / 'tests/bin/saver')!r}{PRELUDE}{textwrap.dedent(text)}")
        env = os.environ | {"RHAPSODY_RUN_DIR": "run"} | (env or {})
        if left is not None:
            end = round(time.time() + left)
            env |= {"SLURM_JOB_START_TIME": str(end - limit), "SLURM_JOB_END_TIME": str(end)}
        argv = [sys.executable, *through, "script.py"]
        processes.append(subprocess.Popen(argv, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.communicate()


def ended(process, code=75):
    out, err = process.communicate(timeout=100)
    assert process.returncode == code and "Traceback" not in err + Path("run/rhapsody.log").read_text(), out + err
    return out, err


def await_files(*names):
    until(lambda: all(map(os.path.exists, names)))


def saved():
    return sorted(path.stem for path in Path().glob("*.saved"))


def signal_all(process, signum):
    everyone = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for each in everyone:
        with suppress(psutil.NoSuchProcess):
            each.send_signal(signum)
    return everyone


def test_ahead_of_the_end_all_save_nothing_counts_as_done_and_no_retry_is_spent(start):
    process = start(
        """
        with rh.Session(cores=4) as s:
            s.submit(pow, 2, 3).result()
            futures = [
                s.submit(rh.Task(function=heed, retries=2)),
                s.submit(program("told", signal="USR2", grace=600).options(estimate=9000)),
                s.submit(program("filed", stop_file="filed.stop")),
                s.submit(rh.Task(shell="sleep 600", restart=rh.Restart(when="none", args="", stop_file="unseen"))),
            ]
            futures.append(s.submit(str, futures[0]))
            print([future.exception().reason for future in futures])
            futures[0].result()
        print("not reached")
        """,
        left=10,
        env={"RHAPSODY_WALLTIME_LEAD": "5 s"},
    )
    out, err = ended(process)
    assert out == f"{['walltime'] * 5}\n" and saved() == ["filed0", "heed0", "told0"]
    assert "out of time, since the job's walltime ends in" in err and "1 done, 5 unfinished" in err
    history = read_history(Path("run"))
    assert history.ended.out_of_time and history.ended.advanced
    assert status("run")["tasks"]["failed"] == 0 and status("run")["state"] == "out of time"
    assert "out of time" in cli("why", "run", "2").stdout


def test_a_task_that_would_not_finish_is_held_back_while_shorter_ones_run(start):
    process = start(
        """
        with rh.Session(cores=1) as s:
            long = s.submit(rh.Task(shell="touch wasted", estimate="4 h"))
            print(long.why())
            print(s.submit(rh.Task(function=lambda: "short", estimate=60)).result())
            time.sleep(1.2)
            print(s.submit(lambda: "later").result())
        """,
        left=FOREVER,
        limit=12 * FOREVER,
        through=["-m", "rhapsody", "run"],
    )
    out, err = ended(process)
    assert "held back: its estimate of 4.0 h does not fit in the 60 min of walltime left" in out
    assert out.endswith("short\nlater\n") and "do not fit in the job's walltime" in err and not Path("wasted").exists()


@pytest.mark.parametrize(
    "waiting",
    [
        "future.result()",
        "from rhapsody.session import waiting; waiting.IDLE_SECONDS = 2; threading.Event().wait()",
        pytest.param("async def wait(): await future\n    asyncio.run(wait())", marks=pytest.mark.soak),
        pytest.param(
            "from concurrent.futures import as_completed; list(as_completed([future]))", marks=pytest.mark.soak
        ),
    ],
)
def test_a_task_that_fits_in_no_such_job_is_named_and_the_run_has_not_advanced(start, waiting):
    text = f"with rh.Session(cores=1) as s:\n    future = s.submit(rh.Task(shell=':', estimate='2 h'))\n    {waiting}"
    _, err = ended(start(text, left=FOREVER, limit=FOREVER))
    assert "Ask for a longer job" in err and not read_history(Path("run")).ended.advanced


def test_clients_have_the_idle_time_to_post_something_that_fits(start):
    text = """
        from rhapsody.session import waiting; waiting.IDLE_SECONDS = 0.1
        with rh.Session("run", cores=1, serve={"idle": 4}) as s:
            (run := rh.connect("run")).submit(rh.Task(shell=":", estimate="2 h"))
            threading.Timer(2.5, lambda: print(run.submit(abs, -1).result())).start()
            s.wait_for_shutdown()
        """
    out, err = ended(start(text, left=FOREVER, limit=FOREVER))
    assert out == "1\n" and "do not fit in the job's walltime" in err


@pytest.mark.parametrize(
    ("signum", "to_all"),
    [
        (signal.SIGUSR1, True),
        (signal.SIGTERM, False),
        pytest.param(signal.SIGUSR1, False, marks=pytest.mark.soak),
    ],
)
def test_a_signal_that_comes_twice_stops_each_rank_once_and_the_scripts_handler_runs(start, signum, to_all):
    process = start(
        f"""
        signal.signal({signum}, lambda *_: Path("handled").touch())
        with rh.Session(cores=7) as s:
            s.submit(rh.Task(function=heed, ranks=2))
            s.submit(program("ranks", ranks=2, signal="TERM"))
            s.submit(program("filed", stop_file="filed.stop"))
            s.submit_together([(program("coupled", signal="USR2"),), (heed, "partner")])
        """
    )
    names = ["coupled0", "filed0", "heed0", "heed1", "partner0", "ranks0", "ranks1"]
    await_files(*(f"{name}.started" for name in names))
    everyone = psutil.Process(process.pid).children(recursive=True)
    for _ in range(2):
        signal_all(process, signum) if to_all else process.send_signal(signum)
        await_files("handled")
    _, err = ended(process)
    assert f"since the run got {signum.name}: 5 unfinished" in err and saved() == names
    assert Path("ranks.out").read_text().count("saving") == 2 and all(is_gone(each.pid) for each in everyone)


def test_after_sigterm_to_every_process_a_command_that_exits_with_0_is_not_done(start):
    process = start(
        """
        with rh.Session(cores=3) as s:
            s.submit(heed)
            s.submit(program("told", signal="TERM"))
            s.submit(rh.Task(shell="trap 'exit 0' TERM; touch plain.started; sleep 600 & wait"))
        """
    )
    await_files("heed0.started", "told0.started", "plain.started")
    signal_all(process, signal.SIGTERM)
    assert "3 unfinished" in ended(process)[1] and saved() == ["heed0", "told0"]


SHAPES = {
    "on a thread": """
        def work():
            with rh.Session(cores=1) as s:
                s.submit(heed).result()
        threading.Thread(target=work).start()
        """,
    "without a block": "rh.Session(cores=1).submit(heed).result()",
    "with a handler that is set later": """
        with rh.Session(cores=1) as s:
            signal.signal(signal.SIGTERM, lambda *_: print("mine"))
            time.sleep(1)
            s.submit(heed)
        """,
}
RARER_SHAPES = {
    "at exit": "rh.Session(cores=1).submit(heed)",
    "with shutdown": "s = rh.Session(cores=1); s.submit(heed); s.shutdown()",
    "asleep": "with rh.Session(cores=1) as s: s.submit(heed); time.sleep(600)",
    "catching all": """
        with rh.Session(cores=1) as s:
            while True:
                try:
                    s.submit(heed).result()
                except Exception:
                    time.sleep(0.01)
        """,
    "with an error of its own": """
        with rh.Session(cores=1) as s:
            raise RuntimeError("no result") from s.submit(heed).exception()
        """,
    "with a handler that exits": """
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        with rh.Session(cores=1) as s:
            s.submit(heed).result()
        """,
    "in a task group": """
        async def wait(future):
            await future
        async def main():
            with rh.Session(cores=1) as s:
                async with asyncio.TaskGroup() as group:
                    group.create_task(wait(s.submit(heed)))
        asyncio.run(main())
        """,
    "as a parent": """
        with rh.Session(cores=1) as s:
            s.submit(lambda: rh.context().submit(heed).result())
        """,
}


@pytest.mark.parametrize(
    ("shape", "through"),
    [(shape, "") for shape in SHAPES]
    + [pytest.param(shape, "", marks=pytest.mark.soak) for shape in RARER_SHAPES]
    + [pytest.param(shape, "-m rhapsody run", marks=pytest.mark.soak) for shape in SHAPES | RARER_SHAPES],
)
def test_a_script_of_any_shape_exits_with_75_once_its_task_has_saved(start, shape, through):
    process = start((SHAPES | RARER_SHAPES)[shape], through=through.split())
    await_files("heed0.started")
    process.terminate()
    out, err = ended(process)
    assert saved() == ["heed0"] and "out of time" in err and ("mine" in out) == ("set later" in shape)


def test_a_run_whose_last_task_ends_after_the_signal_is_done(start):
    process = start(
        """
        def last():
            os.kill(SCRIPT, signal.SIGUSR1)
            time.sleep(0.5)
        SCRIPT = os.getpid()
        with rh.Session(cores=1) as s:
            s.submit(last)
        print(signal.getsignal(signal.SIGUSR1).name)
        """
    )
    assert ended(process, code=0)[0] == "SIG_DFL\n"


@pytest.mark.parametrize(("calls", "code"), [(True, 75), (False, 0)])
def test_a_service_that_the_stop_takes_away_fails_nothing_and_leaves_no_partial_result(start, calls, code):
    process = start(
        f"""
        def last(model):
            replica = model.call(0)
            os.kill(SCRIPT, signal.SIGUSR1)
            time.sleep(0.5)
            os.kill(replica, signal.SIGKILL)
            try:
                return model.call(1) if {calls} else time.sleep(1)
            except rh.ServiceUnavailable:
                return "partial"
        SCRIPT, Model = os.getpid(), type("Model", (), dict(__call__=lambda _, xs: [os.getpid()] * len(xs)))
        with rh.Session(cores=1) as s:
            s.submit(last, s.start(rh.Service("model", model=Model, cores=0, restarts=0)))
        """,
        left=100,
        limit=400,
    )
    assert ("1 unfinished" if calls else "1 done") in ended(process, code)[1]


def test_a_lead_that_is_no_duration_is_refused(start):
    process = start("rh.Session()", env={"RHAPSODY_WALLTIME_LEAD": "soon"}, through=["-m", "rhapsody", "run"])
    assert "RHAPSODY_WALLTIME_LEAD: 'soon' is not a duration" in process.communicate()[1] and process.returncode == 2
