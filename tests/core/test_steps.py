"""A site's cap on Slurm steps."""

from simulated import Cluster, node


def test_tasks_with_ranks_wait_for_a_step_and_others_do_not():
    run = Cluster(node("n1", 8), most_steps=2)
    first, second, third = run.submit_many(3, "md", ranks=2)
    plain = run.submit("plain")
    run.settle()
    assert sorted(run.running()) == [first, second, plain]
    assert run.why(third) == (
        "waits for a Slurm step: the site's max_steps leaves 2 steps for tasks with ranks, "
        "held by task 1 'md' and task 2 'md'"
    )
    assert run.core.progress(run.now).waiting == "task 3 'md' waits for a Slurm step"
    run.finish(first)
    assert run.state(third) == "running"


def test_coupled_tasks_that_need_more_steps_than_the_cap_are_refused():
    run = Cluster(node("n1", 8), most_steps=2)
    assert "for 3 Slurm steps at once" in run.failure(run.submit_together(*[{"ranks": 1}] * 3)[0]).message


def test_a_child_that_needs_its_parents_step_fails_and_keeps_no_sibling_waiting():
    run = Cluster(node("n1", 2), most_steps=1)
    parent = run.submit("parent", ranks=1)
    run.settle()
    wide, plain = run.submit("wide", ranks=2, parent=parent), run.submit("plain", cores=2, parent=parent)
    run.lend(parent)
    run.finish(plain)
    run.tick()
    run.settle()
    assert run.state(wide) == "deadlock"
    assert "max_steps leaves 1 step" in run.failure(wide).message
