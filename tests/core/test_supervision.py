from simulated import RAISED, Cluster, node

from rhapsody.core.accounts import MOST_UNPINNED
from rhapsody.messages import control, services
from rhapsody.messages.values import Failure


def serving(*nodes, **options):
    run = Cluster(*nodes or [node("n1", 4)])
    assert not run.start("model", **options).failure
    run.settle()
    return run


def ready(run, service="model"):
    return [run.replicas[replica] for replica in run.routes[service].replicas]


def cause(run):
    (failed,) = run.sent[services.ServiceFailed]
    return failed.failure.message


def test_fit_is_checked_again_when_a_service_starts():
    run = Cluster(node("n1", 4))
    running, queued = run.submit_many(2, ranks=4)
    run.settle()
    run.start("model")
    assert run.failure(queued).message == (
        "asks for 4 ranks of 1 core, but the allocation has room for 3 such ranks beside the replicas of 'model'."
    )
    run.finish(running)
    assert run.state(running) == "done" and ready(run)


def test_a_replica_goes_ahead_of_tasks():
    run = Cluster(node("n1", 4))
    small = run.submit_many(20)
    run.settle()
    run.start("model", cores=2)
    run.finish(small[0])
    assert run.core.progress(0).waiting == "service 'model' waits for 2 cores"
    run.finish(small[1])
    assert ready(run) and set(run.running()) == set(small[2:4])


def test_a_replica_does_not_take_the_only_place_of_another():
    run = Cluster(node("small", 2), node("large", 4))
    task = run.submit()
    run.settle()
    run.start("a", cores=2), run.start("b", cores=4)
    run.finish(task)
    assert [replica.start.grant[0].node for name in "ab" for replica in ready(run, name)] == ["small", "large"]


def test_a_service_that_tasks_keep_out_fails_at_its_deadline():
    run = Cluster(node("n1", 1))
    run.submit()
    run.settle()
    run.start("model", start_timeout=10)
    run.tick(), run.tick(11)
    assert "running tasks kept it from 1 core for its start_timeout of 10 s" in cause(run)


def test_too_many_replicas_are_refused():
    run = serving(replicas=2)
    refusal = run.answer(control.Scale, "model", 0, 5).failure
    assert refusal.message == "asks for 3 new replicas of 1 core, but there is room for 2"
    assert run.start("other", cores=3).failure.message == (
        "asks for 3 cores, but the allocation has 2 cores beside the replicas of 'model'."
    )
    assert run.start("model").failure.message.startswith("is running already")
    assert len(ready(run)) == 2


def test_even_replicas_of_no_core_have_a_limit():
    refusal = Cluster(node("n1", 1)).start("model", cores=0, replicas=10**9).failure
    assert refusal.message.endswith(f"there is room for {MOST_UNPINNED}")


def test_a_dead_replica_is_restarted_a_bounded_number_of_times():
    run = serving(restarts=2)
    for _ in range(3):
        run.end_replica(*ready(run))
        run.settle()
    assert cause(run) == "has failed: a replica died, and no restart is left (restarts=2)"
    assert run.routes["model"].closed and run.core.ledger.free_cores == 4


def test_a_replica_that_misses_its_deadline_is_not_restarted():
    run = Cluster(node("n1", 1))
    run.start("model", restarts=3)
    run.exchange()
    run.end_replica(*run.replicas.values(), Failure("timeout", "was late"))
    run.settle()
    assert cause(run) == "has failed: a replica was late"


def test_a_lost_node_costs_no_restart_but_what_no_longer_fits_is_given_up():
    run = serving(node("n1", 1), node("n2", 1), node("n3", 1), replicas=2, restarts=0)
    for left in (2, 1, 0):
        run.lose(ready(run)[0].start.grant[0].node)
        run.settle()
        assert len(ready(run)) == left
    assert cause(run) == "has failed: a replica asks for 1 core, but no node is left."


def test_a_broadcast_returns_when_every_replica_has_it():
    run = serving(replicas=2)
    ticket = run.broadcast("model", "load")
    for replica in ready(run):
        run.exchange()
        assert ticket not in run.replies
        run.apply(replica)
    run.exchange()
    assert len(run.replies[ticket].results) == 2


def test_a_new_replica_gets_each_methods_latest_broadcast_before_it_serves():
    run = serving()
    (old,) = ready(run)
    for method, arguments in [("load", b"1"), ("tune", b"2"), ("load", b"3")]:
        run.broadcast("model", method, arguments)
    run.settle()
    raised = run.broadcast("model", "load", b"4")
    run.exchange()
    run.apply(old, RAISED)
    run.exchange()
    assert run.replies[raised].failure
    run.ask(control.Scale, "model", 0, 2)
    run.exchange()
    _, new = run.replicas.values()
    run.load(new)
    run.exchange()
    assert ready(run) == [old]
    run.settle()
    assert ready(run) == [old, new]
    assert [apply.arguments for apply in new.applied] == [b"2", b"3"]


def test_a_replica_that_cannot_repeat_a_broadcast_never_serves():
    run = serving(restarts=1)
    run.broadcast("model", "load")
    run.settle()
    run.end_replica(*ready(run))
    run.exchange()
    (new,) = run.replicas.values()
    run.load(new)
    run.exchange()
    run.apply(new, RAISED)
    run.settle()
    assert "could not repeat a broadcast, which raised ValueError" in cause(run)


def test_stop_returns_when_the_cores_are_free_and_old_handles_stay_dead():
    run = serving(cores=4)
    generation = run.routes["model"].generation
    ticket = run.ask(control.StopService, "model", generation)
    run.exchange()
    assert ticket not in run.replies and not ready(run)
    assert not run.start("model", cores=4).failure
    run.settle()
    assert ticket in run.replies and ready(run)
    assert run.answer(control.Scale, "model", generation, 1).failure.message == "was stopped"
