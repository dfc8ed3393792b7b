import pytest
from simulated import RAISED, Cluster, node, shape

from rhapsody.core.attempts import MOST_LOSSES
from rhapsody.messages import control, records, tasks


def rounds_until_started(run, task, stream, seconds=1.0):
    """In each round the longest running task of an endless stream ends, and another is submitted.

    The core is told of far shorter durations than that, so the bound is the worst: those that were running, two
    rounds of guests that put off the start, and one that cannot.
    """
    for rounds in range(100):
        run.settle()
        if run.state(task) == "running":
            return rounds
        run.submit("small", **stream)
        run.tick(seconds)
        run.finish(min(other for other in run.running() if run.tasks[other].template.name == "small"), None, seconds)
    pytest.fail("it starves")


def sending_ahead(*nodes, many=6, retries=0):
    """A run that has learned that its tasks are short, and the tasks that it has then sent."""
    run = Cluster(*nodes or [node("n1", 1)])
    run.finish(run.submit(), seconds=0.001)
    sent = run.submit_many(many, retries=retries)
    run.settle()
    return run, sent


def held(run):
    return [[attempt.task for attempt in worker.pending] for worker in run.workers.values()]


@pytest.mark.parametrize("seconds", [1.0, 0.001], ids=["one at a time", "sent ahead"])
def test_small_tasks_do_not_starve_a_wide_one(seconds):
    run = Cluster(node("n1", 4), node("n2", 4))
    run.finish(run.submit("small"), seconds=seconds)
    run.submit_many(8, "small")
    run.settle()
    assert rounds_until_started(run, run.submit(ranks=8), {}, seconds) <= 4 * 8


def test_fractions_do_not_starve_a_whole_gpu_beside_a_replica():
    run = Cluster(node("n1", 8, gpus=2))
    run.start("model", cores=0, gpus=0.1)
    run.submit_many(6, "small", gpus=0.3)
    run.settle()
    assert rounds_until_started(run, run.submit(gpus=1), {"gpus": 0.3}) <= 4 * 6


def test_fractions_do_not_starve_ranks_that_cannot_share_a_gpu():
    run = Cluster(node("n1", 16, gpus=3))
    run.submit_many(6, "small", gpus=0.5)
    run.settle()
    assert rounds_until_started(run, run.submit(ranks=3, gpus=0.6), {"gpus": 0.5}) <= 4 * 6


def test_a_task_that_waits_for_a_gpu_does_not_idle_the_cores():
    run = Cluster(node("n1", 6, gpus=1))
    first, second = run.submit_many(2, "train", gpus=1)
    small = run.submit_many(10)
    run.settle()
    assert set(run.running()) == {first, *small[:5]}
    assert run.core.progress(0).waiting == f"task {second} 'train' waits for 1 core and 1 GPU"
    run.finish(first)
    assert set(run.running()) == {second, *small[:5]}


def test_a_task_that_waits_for_a_gpu_does_not_stop_sending_ahead():
    run = Cluster(node("n1", 3, gpus=1))
    run.finish(run.submit(), seconds=0.001)
    first, _ = run.submit_many(2, "train", gpus=1)
    small = run.submit_many(6)
    run.settle()
    assert held(run) == [[first], [small[0], *small[2:4]], [small[1], *small[4:]]]


def test_fractions_share_a_gpu_and_leave_the_other_whole():
    run = Cluster(node("n1", 4, gpus=2))
    run.submit(gpus=0.5), run.submit(gpus=0.25), run.submit(gpus=1)
    run.settle()
    assert [sent.grant[0].gpus for sent in run.sent[tasks.Run]] == [("GPU-0",), ("GPU-0",), ("GPU-1",)]


def test_a_smaller_node_takes_the_ranks_that_are_left_over():
    run = Cluster(node("n1", 4, gpus=1), node("n2", 4, gpus=2))
    run.submit(ranks=3, ranks_per_node=2, gpus=1)
    run.settle()
    assert [slot.node for slot in run.sent[tasks.Run][0].grant] == ["n2", "n2", "n1"]


@pytest.mark.parametrize(
    ("resources", "message"),
    [
        ({"cores": 9}, "asks for 9 cores, but the largest node has 8 cores. Use ranks to span nodes."),
        ({"gpus": 4}, "asks for 1 core and 4 GPUs, but the largest node has 2 GPUs. Use ranks to span nodes."),
        ({"ranks": 2, "memory": 9}, "asks for 2 ranks of 1 core and 9 GiB, but the largest node has 8 GiB."),
        ({"ranks": 11}, "asks for 11 ranks of 1 core, but the allocation has room for 10 such ranks."),
        (
            {"ranks": 8, "ranks_per_node": 4},
            "asks for 8 ranks of 1 core, 4 to a node, but there is room for 4 ranks on 1 node.",
        ),
        ({"cores": 4, "gpus": 1}, "asks for 4 cores and 1 GPU, but no node has room for that."),
    ],
)
def test_a_refusal_says_what_was_asked_and_what_there_is(resources, message):
    run = Cluster(node("n1", 8), node("n2", 2, gpus=2))
    assert run.answer(control.CheckFit, (shape(**resources),)).failure.message == message
    assert run.failure(run.submit(**resources)).message == message


def test_a_gpu_is_refused_on_a_machine_without_one():
    run = Cluster(node("laptop", 8))
    assert run.failure(run.submit(gpus=1)).message == "asks for 1 core and 1 GPU, but the allocation has 0 GPUs."


@pytest.mark.parametrize("links", [20_000, pytest.param(100_000, marks=pytest.mark.soak)])
def test_a_failure_reaches_the_end_of_a_long_chain(links):
    run = Cluster(node("n1", 1), checked=False)
    last = first = run.submit("first")
    for _ in range(links):
        last = run.submit(needs=[last])
    run.finish(first, RAISED)
    late = run.submit(after=[last])
    for task in (last, late):
        assert run.failure(task).message == "did not run: it depends on task 1 'first', which raised ValueError"
    assert run.core.progress(0).tasks["failed"] == links + 2


def test_a_task_waits_for_a_future_from_outside_and_says_so():
    run = Cluster(node("n1", 1))
    promise = run.promise()
    task = run.submit(needs=[promise])
    run.settle()
    assert run.core.progress(0).waiting == "tasks wait for a future from outside the session"
    run.fulfil(promise)
    run.settle()
    assert run.state(task) == "running"


def test_nothing_is_sent_ahead_until_tasks_are_known_to_be_short():
    run = Cluster(node("n1", 1))
    ids = run.submit_many(30)
    run.settle()
    assert held(run) == [ids[:1]]
    run.finish(ids[0], seconds=0.002)
    assert held(run) == [ids[1:11]]


def test_a_slow_task_loses_those_behind_it_to_an_idle_core():
    run, sent = sending_ahead(node("n1", 2), many=4)
    (slow, behind), others = held(run)
    for task in others:
        run.finish(task, seconds=0.001)
    run.tick()
    run.settle()
    assert held(run) == [[slow], [behind]]
    run.drain()
    assert [run.tasks[task].outcome.attempt for task in sent] == [1] * 4


def test_a_task_that_was_sent_ahead_can_be_cancelled():
    run, sent = sending_ahead()
    ticket = run.ask(control.Cancel, sent[3])
    assert ticket not in run.replies
    run.drain()
    assert ticket in run.replies
    assert [run.state(task) for task in sent] == ["done"] * 3 + ["cancelled"] + ["done"] * 2


def test_a_cancel_that_crosses_with_the_start_comes_too_late():
    run, sent = sending_ahead()
    run.end(run.running()[sent[0]])
    ticket = run.ask(control.Cancel, sent[1])
    run.settle()
    assert ticket in run.replies and run.state(sent[1]) == "running"


def test_a_task_that_was_said_to_run_stays_so_when_its_worker_dies_first():
    run = Cluster(node("n1", 1))
    task = run.submit()
    run.decide()
    assert run.answer(control.IsRunning, task).answer
    run.deliver_to("n1")
    run.die(*run.workers.values())
    run.deliver_from("n1")
    run.answer(control.Cancel, task)
    run.drain()
    assert run.state(task) == "done"


def test_terminate_is_answered_when_the_process_is_gone_and_spares_the_others():
    run, sent = sending_ahead(retries=2)
    ticket = run.ask(control.Cancel, sent[0], True)
    run.exchange()
    assert ticket not in run.replies
    run.drain()
    assert ticket in run.replies
    assert [run.state(task) for task in sent] == ["cancelled"] + ["done"] * 5


def test_a_dead_worker_costs_only_the_task_that_had_started():
    run, sent = sending_ahead()
    run.die(run.running()[sent[0]])
    run.drain()
    assert [run.state(task) for task in sent] == ["signal"] + ["done"] * 5


def test_every_long_attempt_is_recorded_as_started():
    run, (task, other) = sending_ahead(many=2, retries=1)
    run.tick(0.001)
    run.finish(task, RAISED, seconds=0.001)
    run.finish(other, seconds=0.001)
    run.tick(0.001)
    assert run.sent[records.Started] == [records.Started(task, 1, "n1"), records.Started(task, 2, "n1")]


def test_lost_nodes_cost_no_retry_until_the_task_looks_like_their_cause():
    run = Cluster(*(node(f"n{number}", 1) for number in range(MOST_LOSSES + 2)))
    task = run.submit()
    for _ in range(MOST_LOSSES + 1):
        run.settle()
        run.lose(run.running()[task].node)
    assert run.state(task) == "node_lost"


def test_a_lost_node_does_not_make_a_long_task_look_short():
    run = Cluster(node("n1", 1), node("n2", 1))
    run.submit()
    run.settle()
    run.lose("n1")
    run.submit_many(10)
    run.drain()
    assert {len(sent.attempts) for sent in run.sent[tasks.Run]} == {1}


@pytest.mark.parametrize("lost", ["n1", "n2"])
def test_fit_is_checked_again_when_a_node_is_lost(lost):
    run = Cluster(node("n1", 2), node("n2", 2))
    running, queued = run.submit_many(2, ranks=4)
    narrow = run.submit(ranks=2)
    run.settle()
    run.lose(lost)
    run.settle()
    assert [run.state(task) for task in (running, queued, narrow)] == ["node_lost", "node_lost", "running"]
    assert run.failure(running).message.startswith(f"lost its node {lost}")
    assert "It cannot run again: it asks for 4 ranks of 1 core" in run.failure(running).message


def test_core_seconds_count_what_is_held():
    run = Cluster(node("n1", 4))
    task = run.submit(cores=3)
    run.settle()
    run.tick(10)
    run.finish(task)
    assert run.core.progress(20).core_seconds == 30
