from simulated import DIED, Cluster, node

from rhapsody.messages import control
from rhapsody.messages.tasks import Run


def sizes(run, task):
    return [len(sent.grant) for sent in run.sent[Run] if sent.attempts[0].task == task]


def test_each_attempt_starts_at_the_largest_size_that_fits():
    run = Cluster(node("n1", 4), node("n2", 4), node("n3", 4))
    other = run.submit(cores=3)
    run.settle()
    task = run.submit(ranks=(3, 10), retries=1)
    run.finish(other)
    run.finish(task, DIED)
    run.lose("n3")
    run.settle()
    assert sizes(run, task) == [9, 10, 8]


def test_a_task_that_loses_a_node_goes_on_ahead_of_those_that_came_since():
    run = Cluster(node("n1", 2), node("n2", 2))
    task = run.submit(ranks=(1, 4))
    run.settle()
    run.submit_many(10, "later")
    run.lose("n2")
    run.settle()
    assert sizes(run, task) == [4, 2]


def test_an_elastic_task_leaves_what_its_companion_needs():
    run = Cluster(node("n1", 4), node("n2", 4))
    first, second = run.submit_together({"ranks": (1, 8)}, {"cores": 3})
    run.settle()
    assert sizes(run, first) == [5] and run.state(second) == "running"


def test_what_no_longer_fits_fails_with_the_lost_node_as_its_cause():
    run = Cluster(node("n1", 2), node("n2", 2))
    running = run.submit(ranks=(3, 4))
    run.settle()
    queued = run.submit(ranks=3)
    run.lose("n2")
    run.settle()
    for failure in (run.failure(running), run.failure(queued)):
        assert failure.reason == "node_lost" and "room for 2 such ranks. The run has lost n2." in failure.message
    assert "has lost n2" in run.answer(control.CheckFit, (run.tasks[queued].template.shape,)).failure.message
