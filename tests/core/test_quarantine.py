from random import Random

import pytest
from simulated import RAISED, Cluster, node

from rhapsody.messages.values import Failure
from rhapsody.messages.watch import Condemn
from rhapsody.policies import Watchdog


def cluster(nodes=3, cores=2, **options):
    return Cluster(*(node(f"n{number}", cores) for number in range(1, nodes + 1)), watchdog=Watchdog(60), **options)


def work(run, fails):
    """Until all tasks have ended. `fails` gets a task, its node and the attempt's number."""
    run.settle()
    while run.unfinished():
        for task, worker in run.running().items():
            run.end(worker, [RAISED if fails(task, worker.node, worker.pending[0].number) else None])
        run.tick()
        run.settle()


def quarantined(run):
    return list(run.core.progress(run.now).quarantined)


def with_a_bad_node():
    run = cluster()
    tasks = run.submit_many(60, retries=1)
    work(run, lambda task, where, attempt: where == "n2")
    return run, tasks


def test_a_node_whose_tasks_then_succeed_elsewhere_gets_no_more():
    run, tasks = with_a_bad_node()
    assert quarantined(run) == ["n2"] and {run.state(task) for task in tasks} == {"done"}
    assert sum("n2" in run.tasks[task].ran_on for task in tasks) <= 8
    *_, last = run.submit_many(5)
    run.settle()
    assert "outside quarantined n2" in run.why(last)


@pytest.mark.parametrize("nodes", [2, 3, 8])
@pytest.mark.parametrize(
    "fails",
    [lambda task, where, attempt: task % 2, lambda task, where, attempt: attempt == 1],
    ids=["everywhere", "at first"],
)
def test_tasks_that_fail_on_any_node_quarantine_none(nodes, fails):
    run = cluster(nodes)
    run.submit_many(60, retries=3)
    work(run, fails)
    assert quarantined(run) == []


@pytest.mark.parametrize("rate", [0.02, 0.3])
def test_nor_do_tasks_that_fail_by_chance(rate):
    run, rng = cluster(8, checked=False), Random(1)
    run.submit_many(4000, retries=5)
    work(run, lambda *_: rng.random() < rate)
    assert quarantined(run) == []


def test_nor_do_they_when_one_node_gets_all_first_attempts():
    run, rng = cluster(checked=False), Random(1)
    for _ in range(3000):
        run.submit(retries=5)
        work(run, lambda *_: rng.random() < 0.05)
    assert quarantined(run) == []


def test_an_elastic_task_does_not_shrink_to_avoid_a_node():
    run = cluster(cores=1)
    task = run.submit(ranks=(2, 3), retries=1)
    run.settle()
    run.handle(Condemn(task, 1, Failure("hang", "made no progress", node="n2")))
    run.settle()
    assert (run.tasks[task].retried, run.running()[task].ranks) == (["hang"], 3)


def test_tasks_that_fail_everywhere_do_not_hide_a_bad_node():
    run = cluster()
    run.submit_many(200, retries=2)
    work(run, lambda task, where, attempt: where == "n2" or task % 5 == 0)
    assert quarantined(run) == ["n2"]


def test_a_retry_waits_for_another_node_but_not_for_ever():
    run = cluster(nodes=2, cores=1)
    task, _ = run.submit_many(2, retries=1)
    run.finish(task, RAISED)
    assert run.why(task) == "waits for 1 core on another node than n1, where it has failed"
    run.tick(11)
    run.settle()
    assert run.tasks[task].ran_on == ["n1", "n1"]


def test_work_that_fits_nowhere_else_gets_a_quarantined_node():
    run, _ = with_a_bad_node()
    run.finish(run.submit(ranks=6))
    run.tick(3)
    run.submit_many(6)
    run.settle()
    assert {worker.node for worker in run.running().values()} == {"n1", "n3"}
    assert run.start("wide", replicas=5).failure is None
    run.drain()
    assert len(run.replicas) == 5


def test_the_last_node_is_used_whatever_it_has_done():
    run, _ = with_a_bad_node()
    run.lose("n1")
    run.lose("n3")
    run.finish(task := run.submit())
    assert run.tasks[task].ran_on == ["n2"]
