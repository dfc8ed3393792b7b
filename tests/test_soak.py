"""Long runs on one machine, for `make soak`."""

import concurrent.futures as cf
import os
import random
import time
from contextlib import suppress

import psutil
import pytest

import rhapsody as rh
from support import status

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

VICTIMS = ("worker_main", "gang_main", "ray::Replica", "mpiexec")


class Double:
    def __call__(self, inputs):
        return [2 * value for value in inputs]


def nap(number, seconds):
    time.sleep(seconds)
    if number % 5 == 0:
        print(number)
    return 2 * number


def through_the_service(number):
    return rh.context().service("double").call(number)


def summed(number):
    return rh.context().comm.allreduce(number)


def kill_one(chance):
    victims = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if any(word in " ".join(process.cmdline()[:4]) for word in VICTIMS):
                victims.append(process)
    with suppress(psutil.Error, IndexError):
        chance.choice(victims).kill()
        return 1
    return 0


@pytest.mark.parametrize("seed", [1, 2])
def test_random_kills_and_cancels_lose_no_task_and_change_no_result(seed):
    chance = random.Random(seed)
    before = set(os.listdir("/dev/shm"))
    sturdy = {"retries": 100}
    kinds = [
        (60, rh.Task(function=nap, **sturdy), lambda: [chance.choice([0] * 30 + [0.1])], lambda result: result),
        (10, rh.Task(function=through_the_service, **sturdy), list, lambda result: result),
        (5, rh.Task(shell="echo $((2 * $1))", **sturdy), list, lambda result: int(result.stdout)),
        (1, rh.Task(function=summed, ranks=2, **sturdy), list, lambda result: result[1]),
    ]
    kills = total = done = 0
    with rh.Session("run", cores=3) as s:
        s.start(rh.Service("double", model=Double, cores=0, replicas=2, restarts=1000))
        while kills < 100:
            chosen = chance.choices(kinds, [kind[0] for kind in kinds], k=300)
            futures = [s.submit(task, number, *more()) for number, (_, task, more, _) in enumerate(chosen)]
            stopped = {future for future in chance.sample(futures, 5) if future.cancel()}
            stopped |= {future for future in chance.sample(futures, 3) if future.terminate()}
            for _ in range(3):
                cf.wait(futures, chance.uniform(0, 0.3))
                kills += kill_one(chance)
            assert not cf.wait(futures, 120).not_done
            for number, (future, (*_, read)) in enumerate(zip(futures, chosen, strict=True)):
                assert future.cancelled() if future in stopped else read(future.result()) == 2 * number
            total, done = total + len(futures), done + len(futures) - len(stopped)
    counts = status("run")["tasks"]
    assert (counts["done"], counts["cancelled"]) == (done, total - done)
    assert set(os.listdir("/dev/shm")) <= before


def test_descriptors_and_threads_do_not_pile_up_as_runners_come_and_go():
    with rh.Session(cores=2) as s:
        controller = psutil.Process(s.submit(os.getppid).result())

        def churn(rounds):
            for number in rounds:
                fresh = {"env": {"FLAVOUR": number}}
                assert s.submit(rh.Task(function=os._exit, **fresh), 1).exception()
                assert s.submit(rh.Task(function=abs, **fresh), -1).result() == 1
                assert s.submit(rh.Task(function=summed, ranks=2, **fresh), 1).result() == [2, 2]
            return controller.num_fds(), controller.num_threads(), len(controller.children(recursive=True))

        early, late = churn(range(10)), churn(range(10, 70))
    assert all(after <= 1.3 * before for before, after in zip(early, late, strict=True))


def test_a_gang_runs_more_tasks_than_mpi_has_communicators():
    with rh.Session(cores=2) as s:
        futures = [s.submit(rh.Task(function=summed, ranks=2), number) for number in range(5000)]
    assert [future.result()[0] for future in futures] == list(range(0, 10_000, 2))


def test_a_stopped_controller_does_not_hold_the_script_for_ever():
    s = rh.Session(cores=1)
    controller = psutil.Process(s.submit(os.getppid).result())
    controller.suspend()
    with pytest.raises(rh.TaskFailed, match="no sign of life"):
        s.submit(abs, 1).result(timeout=120)
    s.shutdown()
    assert not controller.is_running()
