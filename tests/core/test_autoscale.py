"""Services between a least and a most number of replicas."""

from itertools import pairwise

import pytest
from simulated import Cluster, node

from rhapsody.errors import SpecError
from rhapsody.policies import Autoscale


def serving(*nodes, **options):
    run = Cluster(*nodes or [node("n1", 4)])
    assert not run.start("model", **{"most": 4} | options).failure
    run.settle()
    return run


def live(run, seconds, calls=100):
    """Each replica works on one of the calls at a time. Gives how many were ready at each half second."""
    counts = []
    for half in range(2 * seconds):
        open_, ready = calls(half / 2) if callable(calls) else calls, len(run.routes["model"].replicas)
        run.report_load("model", min(open_, ready), max(open_ - ready, 0))
        run.tick(0.5)
        run.settle()
        counts.append(len(run.routes["model"].replicas))
    return counts


def test_it_grows_with_a_lasting_queue_and_shrinks_after_a_calm():
    run = serving()
    assert set(live(run, 10, lambda second: 100 if second == 3 else 0)) == {1}
    assert live(run, 10)[-1] == 4
    counts = live(run, 40, 0)
    assert counts[20] == 4 and counts[-1] == 1


@pytest.mark.parametrize("period", [4, 20, 40, 60])
def test_bursts_do_not_make_it_flap(period):
    counts = live(serving(), 900, lambda second: 100 if second % period < period / 4 + 2 else 0)
    assert max(counts) == 4 and sum(after < before for before, after in pairwise(counts)) <= 900 / period / 3


def test_a_steady_load_settles_on_one_size():
    assert len(set(live(serving(node("n1", 16), most=16), 300, 5)[120:])) == 1


def test_extra_replicas_yield_to_tasks_of_their_priority_and_come_back():
    run = serving()
    live(run, 10)
    task = run.submit(cores=2)
    assert live(run, 10)[-1] == 2 and run.state(task) == "running"
    run.finish(task)
    assert live(run, 10)[-1] == 4


def test_they_go_ahead_of_lower_tasks_and_yield_to_higher_ones():
    run = serving(priority=1)
    low = run.submit_many(20)
    live(run, 10)
    for task in low[:3]:
        run.finish(task)
        live(run, 3)
    assert live(run, 10)[-1] == 4 and not run.running()
    high = run.submit(priority=1)
    assert live(run, 5)[-1] == 3 and list(run.running()) == [high]


def test_they_stay_if_a_task_waits_for_something_else():
    run = serving(node("n1", 6, gpus=1))
    _, waiting = run.submit_many(2, gpus=1)
    assert live(run, 10)[-1] == 4 and set(live(run, 10)) == {4} and run.state(waiting) == "pending"


def test_they_yield_to_the_replicas_that_another_service_keeps():
    run = serving(priority=5)
    live(run, 10)
    assert not run.start("other", replicas=3).failure
    assert live(run, 5)[-1] == 1 and len(run.routes["other"].replicas) == 3


def test_a_gang_that_loses_a_node_starts_again_whole():
    run = serving(node("n1", 1), node("n2", 1), node("n3", 1), ranks=2, most=0)
    (before,) = run.replicas.values()
    run.lose(lost := before.start.grant[1].node)
    run.settle()
    (after,) = run.replicas.values()
    assert {slot.node for slot in after.start.grant} == {"n1", "n2", "n3"} - {lost}


@pytest.mark.parametrize("bad", [-1, "soon", None, True, float("nan")])
def test_the_policy_takes_only_durations(bad):
    with pytest.raises(SpecError, match="Autoscale: down"):
        Autoscale(down=bad)
