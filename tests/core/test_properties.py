"""Random runs. `invariants.Witness` checks each after every event."""

from math import inf
from random import Random

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from simulated import DIED, RAISED, STOPPED, Cluster, node, shape

from rhapsody.core.ledger import Ledger
from rhapsody.messages import control
from rhapsody.messages.power import Rating, Reading, Sensor
from rhapsody.messages.tasks import Run
from rhapsody.messages.values import Failure
from rhapsody.policies import FairShare, PowerBudget, Watchdog

SERVICES = "abc"


class Suspicious(Watchdog):
    def distrusts(self, node, others):
        return True


def seeded(examples):
    return settings(
        max_examples=examples, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )


def some(rng, candidates):
    """One of them in a list, or none if there is none."""
    candidates = list(candidates)
    return [rng.choice(candidates)] if candidates else []


def resources(rng, cores=(1, 1, 1, 2, 3)):
    gpus = rng.choice([0] * 8 + [0.25, 0.5, 0.6, 1, 2])
    return {"cores": rng.choice(cores), "gpus": gpus, "memory": rng.choice([0, 0, 0, 0, 1, 3])}


def task_fields(run, rng, parent=None):
    fields = resources(rng) | {"name": rng.choice("xy"), "retries": rng.choice([0, 1, 2]), "parent": parent}
    fields |= {"priority": rng.choice([0, 0, 0, 1]), "estimate": rng.choice([None, None, 0.001, 10])}
    if rng.random() < 0.4:
        fields |= {"ranks": rng.choice([rng.randint(1, 5), (rng.randint(1, 3), 6)])}
        fields |= {"ranks_per_node": rng.choice([0, 0, 1, 2])}
    known = [id_ for id_, task in run.tasks.items() if (task.parent and task.parent[0]) == parent][-8:]
    for kind in ("needs", "after"):
        fields[kind] = [task for _ in range(rng.choice([0, 0, 0, 1, 2])) for task in some(rng, known)]
    return fields


def submit(run, rng):
    run.submit_many(rng.choice([1, 1, 2]), **task_fields(run, rng))


def submit_together(run, rng):
    run.submit_together(*(task_fields(run, rng) for _ in range(rng.randint(1, 3))))


def submit_chain(run, rng):
    links = [id_ for id_, task in run.tasks.items() if not task.parent][-1:]
    for _ in range(rng.randint(1, 6) if len(run.core.tasks.unfinished) < 30 else 0):
        links = [run.submit("x", needs=links, retries=rng.choice([0, 0, 1]))]


def submit_to_pool(run, rng):
    run.submit_many(rng.randint(1, 3), pool=rng.choice(SERVICES), cores=rng.choice([1, 1, 2]), retries=1)


def be_parent(run, rng):
    for task in some(rng, [task for task in run.running() if task not in run.reclaiming()]):
        rank = rng.randrange(run.running()[task].ranks)
        if rank in run.running()[task].lent:
            run.reclaim(task, rank)
        elif len(run.core.tasks.unfinished) < 30:
            run.submit_many(rng.randint(1, 2), **rng.choice([task_fields(run, rng, task), {"parent": task}]))
            run.lend(task, rank, timed=rng.random() < 0.2)


def submit_small(run, rng):
    if len(run.core.tasks.unfinished) < 30:
        run.submit_many(rng.randint(1, 12), "x", retries=rng.choice([0, 1]))


def one_at_a_time(run, rng):
    """A script that waits for all, and for a quick task. What it does next may get that one's grant."""
    if not open_promises(run):
        run.handle(control.TimeLeft(inf))
        lift_the_budget(run)
        run.drain()
        task = run.submit("x")
        run.settle()
        for _ in range(12):
            if task in run.running():
                run.finish(task, seconds=0.0001)
                task = run.submit("x") if rng.random() < 0.9 else None


def promise(run, rng):
    if rng.random() < 0.5:
        run.promise()
    else:
        for id_ in some(rng, open_promises(run)):
            run.fulfil(id_, rng.choice([None, None, RAISED]))


def open_promises(run):
    return [id_ for id_, task in run.tasks.items() if not task.template and not task.outcome]


def ask_about_task(run, rng):
    leased = [task for lease in run.core.leases.by_id.values() for task in lease.tasks]
    said_to_run = [id_ for id_ in run.core.tasks.unfinished if run.tasks[id_].said_to_run]
    anything = [id_ for id_, task in run.tasks.items() if task.template]
    for task in some(rng, rng.choice([leased, leased, said_to_run, anything])):
        if rng.random() < 0.6:
            run.ask(rng.choice([control.IsRunning, control.Why]), task)
        else:
            run.ask(control.Cancel, task, rng.random() < 0.4)


def cancel_queued(run, rng):
    run.ask(control.CancelQueued)


def tick(run, rng):
    run.tick(rng.choice([0.01, 0.1, 5]))


def learn_the_time_left(run, rng):
    run.handle(control.TimeLeft(rng.choice([None, 5, 12, inf])))


def start_service(run, rng):
    options = {"replicas": rng.randint(1, 3), "restarts": rng.randint(0, 2), "start_timeout": rng.choice([3, 600])}
    if not (pool := rng.random() < 0.4):
        options |= {"most": rng.choice([0, 4, 9]), "priority": rng.choice([0, 0, 1]), "ranks": rng.choice([0, 0, 2])}
    run.start(rng.choice(SERVICES), pool=pool, **options, **resources(rng, cores=(0, 0, 1, 1, 2)))


def report_load(run, rng):
    for name in some(rng, run.routes if run.nodes else ()):
        run.report_load(name, rng.randint(0, 4), rng.choice([0, 100, 100]))
        for _ in range(2):
            run.tick(1)


def ask_service(run, rng):
    name = rng.choice([*run.routes, *run.routes, "unknown"])
    generation = rng.choice([0, 0, 0, rng.randint(1, 4)])
    broadcast = (control.Broadcast, rng.choice(["load", "tune"]), b"")
    scale = (control.Scale, rng.randint(1, 4))
    kind, *fields = rng.choice([broadcast] * 4 + [scale] * 3 + [(control.StopService,), (control.CountReplicas,)])
    run.ask(kind, name, generation, *fields)


def lose_node(run, rng):
    for name in some(rng, run.nodes):
        run.lose(name)


def deliver_to(run, rng):
    for name in some(rng, [name for name in run.nodes if run.to_node[name]]):
        for _ in range(rng.randint(1, len(run.to_node[name]))):
            run.deliver_to(name)


def deliver_from(run, rng):
    for name in some(rng, [name for name in run.nodes if run.from_node[name]]):
        for _ in range(rng.randint(1, len(run.from_node[name]))):
            run.deliver_from(name)


def work(run, rng):
    for worker in some(rng, run.workers.values()):
        if rng.random() < 0.3:
            run.begin(worker)
        else:
            failures = rng.choices([None, RAISED], [4, 1], k=rng.choice([1, 1, 3]))
            run.end(worker, failures, seconds=rng.choice([0.001, 0.001, 0.001, 0.003]))


def heed_or_obey(run, rng):
    for task in some(rng, run.running()):
        run.heed(task)
    for task in some(rng, run.told_to_stop()):
        run.end(run.running()[task], [STOPPED])


def change_the_budget(run, rng):
    if run.core.leases.power:
        run.set_budget(PowerBudget({0: rng.choice([20, 60, 100, 200]), 10**6: 10**6}))


def read_sensors(run, rng):
    for name in some(rng, run.nodes):
        run.handle(Reading(name, [rng.choice([rng.uniform(5, 80)] * 5 + ["is frozen"])]))


def lift_the_budget(run):
    if run.core.budget:
        run.set_budget(PowerBudget("1 GW"))
        run.tick(2)


def kill_worker(run, rng):
    for worker in some(rng, run.workers.values()):
        run.die(worker)


def serve(run, rng):
    for replica in some(rng, run.replicas.values()):
        if replica.stopping and rng.random() < 0.5:
            run.end_replica(replica)
        elif not replica.loaded:
            run.load(replica)
        elif replica.inbox:
            run.apply(replica, RAISED if rng.random() < 0.15 else None)


def kill_replica(run, rng):
    for replica in some(rng, run.replicas.values()):
        run.end_replica(replica, DIED if replica.loaded else rng.choice([DIED, Failure("timeout", "was late")]))


ALWAYS = {deliver_to: 20, deliver_from: 20, work: 20, serve: 10}
SOMETIMES = {
    submit: 8,
    submit_small: 5,
    submit_together: 2,
    submit_chain: 3,
    submit_to_pool: 2,
    be_parent: 6,
    one_at_a_time: 0.5,
    promise: 2,
    ask_about_task: 10,
    cancel_queued: 0.5,
    tick: 3,
    learn_the_time_left: 1,
    start_service: 2,
    ask_service: 5,
    report_load: 4,
    lose_node: 0.7,
    heed_or_obey: 6,
    change_the_budget: 1,
    read_sensors: 4,
    kill_worker: 3,
    kill_replica: 1.5,
}

machines = st.lists(st.tuples(st.integers(1, 6), st.integers(0, 3), st.sampled_from([4, 8])), min_size=1, max_size=4)


def random_machine(rng):
    return [(rng.randint(1, 6), rng.randint(0, 3), rng.choice([4, 8])) for _ in range(rng.randint(1, 4))]


def nodes_of(sizes):
    return [node(f"n{number}", *size) for number, size in enumerate(sizes, 1)]


def run_out_of_time(run, rng):
    run.decide()
    run.handle(control.Stop("it got SIGTERM", patience=1, seconds=2))
    sent, unfinished = len(run.sent[Run]), run.unfinished()
    for action in rng.choices([lose_node, kill_replica, deliver_to], k=3):
        action(run, rng)
    for _ in range(20):
        run.tick(1)
        run.settle()
    assert run.core.walltime.is_over(run.now) and len(run.sent[Run]) == sent
    assert not {run.state(task) for task in unfinished} & {"node_lost", "unavailable"}


def play(sizes, seed, steps):
    rng = Random(seed)
    policy, most_steps = rng.choice([None, None, FairShare({"x": 2})]), rng.choice([None, None, 1, 2])
    run = Cluster(*nodes_of(sizes), policy=policy, most_steps=most_steps, watchdog=rng.choice([None, Suspicious(60)]))
    if rng.random() < 0.5:
        sensors = {
            name: [Sensor("RAPL", True, info.gpus, 10.0)] for name, info in run.nodes.items() if rng.random() < 0.6
        }
        run.core.metering.begin(sensors, Rating(10, 15, 30), run.now)
    # Each run leaves some kinds of event out, and so goes deeper into the others.
    weights = ALWAYS | {action: weight for action, weight in SOMETIMES.items() if rng.random() < 0.75}
    for _ in range(steps):
        (action,) = rng.choices(list(weights), list(weights.values()))
        action(run, rng)
        if rng.random() < 0.5:
            run.decide()
    for id_ in open_promises(run):
        run.fulfil(id_)
    if (ending := rng.random()) < 0.7:
        run.handle(control.TimeLeft(inf))
        lift_the_budget(run)
        run.drain()
        run.witness.check_drained()
    elif ending < 0.9:
        run_out_of_time(run, rng)
    run.handle(control.Goodbye())
    run.settle()
    run.witness.check_drained()
    assert not run.workers and not run.replicas
    assert run.core.ledger.free_cores == run.core.ledger.cores


@pytest.mark.parametrize("seed", range(30))
def test_any_run_keeps_the_invariants_and_drains(seed):
    play(random_machine(Random(seed)), seed, steps=300)


@pytest.mark.soak
@pytest.mark.timeout(3600)
@seeded(1500)
@given(machines, st.integers(0, 2**32), st.sampled_from([100, 300, 1500]))
def test_many_long_runs_keep_the_invariants_and_drain(sizes, seed, steps):
    play(sizes, seed, steps)


@seeded(150)
@given(machines, st.integers(1, 9), st.integers(0, 3), st.integers(1, 2), st.sampled_from([0, 0.4, 1]))
def test_whether_a_shape_fits_does_not_depend_on_the_order_of_nodes(sizes, ranks, per_node, cores, gpus):
    """Or a task that was accepted could wait for ever on an idle allocation."""
    nodes, wanted = nodes_of(sizes), shape(ranks, cores, gpus, 0, per_node)
    assert bool(Ledger(nodes).place(wanted)) == bool(Ledger(reversed(nodes)).place(wanted))
