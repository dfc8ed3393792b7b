"""Tasks that can stop make room for higher priorities, and elastic ones grow back."""

import pytest
from simulated import RAISED, STOPPED, Cluster, node
from test_elastic import sizes

from rhapsody.core.preemption import MOST_BAD_STOPS
from rhapsody.messages.control import Cancel, Notice
from rhapsody.messages.tasks import RestartPlan


def running_solver(*nodes, seconds=30, **fields):
    run = Cluster(*nodes or [node("n1", 8)])
    task = run.submit("solver", **{"ranks": (2, 8)} | fields)
    run.settle()
    run.heed(task)
    run.wait(seconds)
    return run, task


def test_it_shrinks_for_a_higher_priority_and_grows_back_at_no_cost_in_retries():
    run, solver = running_solver()
    urgent = run.submit("urgent", cores=4, priority=1)
    run.wait(1)
    assert run.state(urgent) == "running" and sizes(run, solver) == [8, 4]
    run.heed(solver)
    run.finish(urgent)
    run.wait(1)
    assert sizes(run, solver) == [8, 4], "the room has not been idle for long enough"
    run.wait(5)
    run.finish(solver)
    assert sizes(run, solver) == [8, 4, 8] and run.state(solver) == "done"


def test_a_program_that_has_only_just_started_gives_way_too():
    run = Cluster(node("n1", 1))
    run.submit("program", restart=RestartPlan("*", (), 10, None, 5.0, None))
    run.settle()
    urgent = run.submit("urgent", priority=1)
    run.wait(1.5)
    assert run.state(urgent) == "running"


def test_a_task_of_fixed_size_waits_and_keeps_its_turn():
    run, task = running_solver(ranks=8)
    later, urgent = run.submit(cores=8), run.submit("urgent", priority=1)
    run.wait(1)
    assert list(run.running()) == [urgent]
    run.finish(urgent)
    assert list(run.running()) == [task] and run.state(later) == "pending"


@pytest.mark.parametrize("case", ["same priority", "never looked", "would not help", "about to end", "a parent"])
def test_nothing_is_stopped_without_a_gain(case):
    run = Cluster(node("n1", 8))
    run.submit("other", cores=2, estimate=1000)
    task = run.submit("solver", ranks=6, estimate=30.5 if case == "about to end" else None)
    run.settle()
    if case != "never looked":
        run.heed(task)
    if case == "a parent":
        run.submit(parent=task)
    run.wait(30)
    run.submit("urgent", cores=8 if case == "would not help" else 4, priority=int(case != "same priority"))
    run.wait(0.4 if case == "about to end" else 10)
    assert run.tasks[task].retried == []


def test_as_few_stop_as_make_room_and_the_lowest_first():
    run = Cluster(node("n1", 8))
    tasks = [run.submit(f"t{priority}", cores=2, priority=priority) for priority in (2, 0, 1, 3)]
    run.settle()
    for task in tasks:
        run.heed(task)
    run.wait(30)
    run.submit("urgent", cores=4, priority=5)
    run.wait(5)
    assert [len(run.tasks[task].retried) for task in tasks] == [0, 1, 1, 0]


def test_the_first_to_stop_does_not_take_its_cores_back():
    run = Cluster(node("n1", 4))
    quick, slow = run.submit_many(2, cores=2, estimate=100)
    run.settle()
    run.heed(quick)
    run.heed(slow)
    run.wait(30)
    urgent = run.submit("urgent", cores=4, priority=1)
    run.wait(1, obeying=False)
    assert run.why(urgent).endswith("'task' has been told to stop and give way")
    run.finish(quick, STOPPED)
    run.wait(5, obeying=False)
    assert list(run.running()) == [slow] and run.why(slow).endswith(f"ago to stop for task {urgent} 'urgent'")
    run.finish(slow, STOPPED)
    assert list(run.running()) == [urgent]


def test_quick_urgent_tasks_that_have_a_core_stop_nothing():
    run, solver = running_solver(ranks=(2, 7))
    run.finish(run.submit("quick", priority=1), seconds=0.001)
    run.submit_many(200, "quick", priority=1)
    run.wait(0.1)
    assert sizes(run, solver) == [7]


def test_it_gives_way_to_replicas():
    run, solver = running_solver()
    run.start("model", cores=2, most=3, priority=1)
    run.wait(1)
    assert sizes(run, solver) == [8, 6]
    run.heed(solver)
    run.report_load("model", 1, 100)
    run.wait(4)
    assert sizes(run, solver) == [8, 6, 4] and len(run.routes["model"].replicas) == 2


def test_it_is_not_stopped_for_a_replica_beside_which_it_could_never_go_on():
    run, solver = running_solver(ranks=8)
    run.start("model", cores=2)
    run.wait(10)
    assert sizes(run, solver) == [8] and run.state(solver) == "running"


def test_tasks_that_run_together_stop_together_or_not_at_all():
    run = Cluster(node("n1", 4))
    first, second = run.submit_together({"cores": 2}, {"cores": 2})
    run.settle()
    run.heed(first)
    run.submit("later", cores=4)
    urgent = run.submit("urgent", priority=1)
    run.wait(10)
    assert run.state(urgent) == "pending"
    run.heed(second)
    run.wait(30)
    assert list(run.running()) == [urgent]
    run.finish(urgent)
    assert sorted(run.running()) == [first, second]


def test_one_that_misses_its_time_is_ended_and_at_last_left_alone():
    run = Cluster(node("n1", 1))
    program = run.submit("program", restart=RestartPlan("*", (), 10, None, 5.0, None))
    for _ in range(MOST_BAD_STOPS):
        run.wait(20)
        urgent = run.submit("urgent", priority=1)
        run.wait(4, obeying=False)
        assert run.state(urgent) == "pending"
        run.wait(2, obeying=False)
        run.finish(urgent)
    run.submit("urgent", priority=1)
    run.wait(60)
    assert run.tasks[program].retried == ["preempted"] * MOST_BAD_STOPS and run.state(program) == "running"
    assert "was told to stop for task 2 'urgent', and was ended after 5" in run.sent[Notice][0].text


@pytest.mark.parametrize(("ending", "state"), [(None, "done"), (RAISED, "running")])
def test_an_attempt_may_end_otherwise_after_it_was_told(ending, state):
    run, solver = running_solver()
    run.submit("urgent", priority=1)
    run.wait(1, obeying=False)
    run.finish(solver, ending)
    assert run.state(solver) == state


def test_a_task_that_has_given_way_has_started_for_good():
    run, solver = running_solver(ranks=8)
    run.submit("urgent", priority=1)
    run.wait(1)
    run.ask(Cancel, solver)
    assert run.state(solver) == "pending"


@pytest.mark.parametrize(("idle_cores", "seconds"), [(10, 2), (1, 11)])
def test_a_small_gain_takes_longer_to_be_worth_a_restart(idle_cores, seconds):
    run = Cluster(node("n1", 10 + idle_cores))
    other, solver = run.submit(cores=idle_cores), run.submit("solver", ranks=(1, 20))
    run.settle()
    run.heed(solver)
    run.wait(30)
    run.finish(other)
    run.wait(seconds - 0.5)
    assert sizes(run, solver) == [10]
    run.wait(1)
    assert sizes(run, solver) == [10, 10 + idle_cores]


def test_it_does_not_grow_near_its_end_or_into_what_a_wide_task_waits_for():
    for estimate, wide in ((35, 0), (None, 4)):
        run = Cluster(node("n1", 8))
        first, _ = run.submit_many(2, cores=2)
        solver = run.submit("solver", ranks=(1, 8), estimate=estimate)
        run.settle()
        run.heed(solver)
        if wide:
            run.submit("wide", cores=wide)
        run.wait(30)
        run.finish(first)
        run.wait(20 if wide else 4.5)
        assert sizes(run, solver) == [4]
