"""Real tasks that give way. The rules are in core/test_giving_way.py."""

import sys
import time
from pathlib import Path

import pytest

import rhapsody as rh
from rhapsody.policies import Watchdog
from support import cli, until

LOOP = """
import pathlib, time
import rhapsody as rh

def work():
    here = rh.context()
    if saved := here.checkpoint.restore():
        return print("went on from", saved[0])
    while not here.stopping:
        pathlib.Path("started").touch()
        time.sleep(0.01)
    here.checkpoint.save(7, None)
"""
PROGRAM = """
    [ $# = 0 ] || { echo "went on from $(cat $1)"; exit; }
    trap 'echo 7 >state; exit 0' TERM
    touch started
    until [ -e STOP ]; do sleep 0.05; done
    echo 7 >state
"""


def function():
    exec(LOOP, scope := {})
    scope["work"]()


def restart(**how):
    return rh.Restart(**how, when="state", args=["{file}"])


KINDS = {
    "function": rh.Task(function=function, cores=2),
    "script": rh.Task(command=[sys.executable, "-c", LOOP + "work()"], cores=2),
    "stop file": rh.Task(shell=PROGRAM, restart=restart(stop_file="STOP"), cores=2),
    "signal to ranks": rh.Task(shell=PROGRAM, restart=restart(signal="TERM"), ranks=2),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_saves_makes_room_and_goes_on_while_others_see_nothing(kind):
    def bystander():
        while not Path("over").exists():
            if rh.context().stopping:
                return
            time.sleep(0.01)

    with rh.Session("run", cores=3) as s:
        other = s.submit(rh.Task(function=bystander, priority=1))
        low = s.submit(KINDS[kind].options(name="low"))
        until(Path("started").exists)
        assert s.submit(rh.Task(function=abs, priority=1), -1).result() == 1
        low.result()
        Path("over").touch()
    assert "went on from 7" in cli("logs", "run", low.id).stdout
    assert "at attempt 2, after 1 stop to give way" in cli("why", "run", low.id).stdout
    assert "attempt" not in cli("why", "run", other.id).stdout


def test_a_task_that_hangs_is_caught_even_after_it_was_asked_to_grow():
    def hang_at_first():
        here = rh.context()
        here.heartbeat()
        if here.attempt == 1 and not here.stopping:
            Path("started").touch()
            time.sleep(1000)

    with rh.Session(cores=2, policies=[Watchdog(stall=8)]) as s:
        other = s.submit(until, Path("started").exists)
        until(other.running)
        assert s.submit(rh.Task(function=hang_at_first, ranks=(1, 2), retries=1)).result(60) == [None, None]


def test_an_error_while_it_saves_is_told(capfd):
    def fail_to_save():
        here = rh.context()
        while here.attempt == 1 and not here.comm.allreduce(here.stopping):
            Path("started").touch()
            time.sleep(0.01)
        if here.attempt == 1 and here.stopping and here.rank == 1:
            raise OSError("the disk is full")

    with rh.Session("run", cores=2) as s:
        s.submit(rh.Task(function=fail_to_save, ranks=2))
        until(Path("started").exists)
        s.submit(rh.Task(function=abs, priority=1), -1)
    assert "was told to stop for task 2 'abs', and raised OSError: the disk is full" in capfd.readouterr().err
