"""What is held back, and what is ended when."""

from simulated import DIED, Cluster, node

from rhapsody.messages.control import Heeding, Stop, TimeLeft
from rhapsody.messages.tasks import RestartPlan


def restart(grace=60):
    return RestartPlan("*.restart", (), None, "stop", grace, None)


def after(run, seconds):
    run.tick(seconds)
    run.settle()
    return set(run.running())


def test_a_task_of_60_s_with_20_s_left_is_held_back_unless_it_can_restart():
    run = Cluster(node("n1", 4))
    run.handle(TimeLeft(20))
    long = run.submit("long", estimate=60)
    dependent = run.submit(needs=[long])
    others = {run.submit(estimate=60, restart=restart()), run.submit(estimate=19), run.submit()}
    assert after(run, 0) == others and not run.core.walltime.is_stalled()
    assert "estimate of 60 s does not fit in the 20 s of walltime left" in run.why(long)
    assert "task 1 'long', which is held back" in run.why(dependent)
    assert run.core.progress(run.now).waiting.startswith("1 task held back")
    for task in others:
        run.finish(task)
    assert run.core.walltime.is_stalled()


def test_a_task_that_fitted_when_it_was_submitted_is_held_back_once_it_no_longer_does():
    run = Cluster(node("n1", 1))
    run.handle(TimeLeft(100))
    first, second = run.submit_many(2, estimate=60)
    run.settle()
    run.tick(60)
    run.finish(first, seconds=60)
    assert not run.running() and "held back" in run.why(second)


def test_coupled_tasks_are_held_back_for_one_that_cannot_restart():
    run = Cluster(node("n1", 2))
    run.handle(TimeLeft(20))
    first, _ = run.submit_together({"restart": restart(), "estimate": 90}, {"estimate": 60})
    assert not after(run, 0) and "estimate of 60 s" in run.why(first)


def test_only_tasks_with_an_estimate_wait_for_slurms_answer():
    run = Cluster(node("n1", 2))
    run.handle(TimeLeft(None))
    estimated, other = run.submit(estimate=60), run.submit()
    assert after(run, 0) == {other} and "waits for Slurm" in run.why(estimated)
    run.handle(TimeLeft(100))
    assert after(run, 0) == {other, estimated}


def test_each_task_gets_its_own_time_to_stop_cut_to_what_is_left_and_none_fails():
    run = Cluster(node("n1", 4))
    plain, heeding = run.submit(), run.submit()
    brief, slow = run.submit(restart=restart(grace=10)), run.submit(restart=restart(grace=600))
    queued = run.submit()
    run.settle()
    run.handle(Stop("the run got SIGTERM", patience=3, seconds=18))
    run.handle(Heeding([(heeding, 1)]))
    assert after(run, 2) == {plain, heeding, brief, slow}
    assert after(run, 2) == {heeding, brief, slow}
    assert after(run, 7) == {heeding, slow}
    assert not after(run, 8) and run.core.walltime.is_over(run.now)
    assert [run.tasks[task].retried for task in (plain, heeding, brief, slow, queued)] == [["walltime"]] * 4 + [[]]
    assert len(run.unfinished()) == 5 and "will not start in this run" in run.why(queued)


def test_while_the_run_stops_a_task_can_still_finish_but_not_a_program_that_was_told_to_stop():
    run = Cluster(node("n1", 3))
    plain, told, killed = run.submit(), run.submit(restart=restart()), run.submit()
    run.settle()
    run.handle(Stop("the job ends", patience=100, seconds=100))
    run.finish(plain), run.finish(told), run.finish(killed, DIED)
    assert [run.state(task) for task in (plain, told, killed)] == ["done", "pending", "pending"]


def test_a_node_that_is_lost_while_the_run_stops_fails_no_task_since_the_next_job_has_it_again():
    run = Cluster(node("n1", 1), node("n2", 3))
    run.start("pool", pool=True, cores=2)
    wide, queued = run.submit_many(2, ranks=2)
    in_pool, dependent = run.submit(pool="pool"), run.submit(needs=[wide])
    run.settle()
    run.handle(Stop("the run got SIGTERM", patience=3, seconds=18))
    run.lose("n2")
    run.settle()
    late = run.submit(ranks=2)
    assert not after(run, 4) and run.core.walltime.is_over(run.now)
    assert {run.state(task) for task in (wide, queued, in_pool, dependent, late)} == {"pending"}


def test_while_the_run_stops_no_child_fails_for_lack_of_room_beside_its_parent():
    run = Cluster(node("n1", 2, gpus=1))
    parent = run.submit(gpus=1)
    run.settle()
    run.handle(Stop("the run got SIGTERM", patience=3, seconds=18))
    assert run.state(run.submit(parent=parent, gpus=1)) == "pending"
