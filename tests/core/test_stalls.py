from simulated import Cluster, node

from rhapsody.messages.control import Notice
from rhapsody.messages.watch import CheckpointWaits, Examine, Examined, Finding, Pulse, Pulses
from rhapsody.policies import Watchdog


def gang(**fields):
    run = Cluster(node("n1", 1), node("n2", 1), watchdog=Watchdog(10))
    task = run.submit(ranks=2, **fields)
    run.settle()
    return run, task


def report(run, task, quiet, ranks=(0, 1), attempt=1, first_sign=1.0):
    for rank in ranks:
        run.handle(Pulses(f"n{rank + 1}", [Pulse(task, attempt, rank, quiet, first_sign)]))
    run.tick()


def test_a_silent_node_is_no_stall_and_its_loss_costs_no_retry():
    run, task = gang()
    report(run, task, quiet=0)
    run.tick(30)
    report(run, task, quiet=30, ranks=[0])
    assert not run.sent[Examine]


def test_a_wait_for_storage_is_no_stall():
    run, task = gang()
    report(run, task, quiet=0)
    run.handle(CheckpointWaits([task], {}))
    run.tick(30)
    run.handle(CheckpointWaits([], {}))
    report(run, task, quiet=30)
    assert not run.sent[Examine]


def test_a_retry_that_hangs_before_its_first_sign_is_ended_too():
    run, task = gang(retries=1)
    for attempt, first_sign, allowed in [(1, 20.0, 10), (2, None, 100)]:
        run.sent[Examine].clear()
        report(run, task, 0, attempt=attempt, first_sign=first_sign)
        run.tick(allowed - 1)
        report(run, task, allowed - 1, attempt=attempt, first_sign=first_sign)
        assert not run.sent[Examine]
        run.tick(2)
        report(run, task, allowed + 1, attempt=attempt, first_sign=first_sign)
        for rank, order in enumerate(run.sent[Examine]):
            finding = Finding(Pulse(task, attempt, rank, allowed, None), order.node, "communicating", "")
            run.handle(Examined(order.node, task, attempt, [finding]))
        run.settle()
    assert run.tasks[task].retried == ["hang"] and "for 100 s: no rank stands out" in run.failure(task).message


def test_only_a_rank_that_is_steadily_slow_is_a_straggler():
    run, task = gang()
    busy = [0.0, 0.0]
    for second, slow in enumerate([0, 0, None, 0, 0, None, 1, 1, 1, 1, 1]):
        for rank in (0, 1):
            busy[rank] += 1.8 if rank == slow else 1.0
            pulse = Pulse(task, 1, rank, 0, 1.0, 10 * second + 1, 10 * second, 2.0 * second, busy[rank])
            run.handle(Pulses(f"n{rank + 1}", [pulse]))
        run.tick(2)
    assert [notice.text for notice in run.sent[Notice]] == [
        "rank 1 of task 1 'task' on n2 is a straggler: it works for 0.18 s a step, and its peers for 0.1 s"
    ]
