"""Half an hour of steady, mixed work on 16 nodes. Whatever leaks, by the task or by the second, shows as growth."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor, wait
from itertools import count
from pathlib import Path
from uuid import uuid4

import numpy as np
import psutil
from workloads import check

import rhapsody as rh
from rhapsody.policies import PowerBudget, Watchdog
from solos.in_a_job import in_a_job
from solos.roles import by_role, footprint

NODES, CORES = 16, 2
WARM_UP_SECONDS, SECONDS, TURN_SECONDS, LOOK_SECONDS = 240, 1800, 2, 10
PARTS = {"at first": slice(None, 18), "halfway": slice(81, 99), "at last": slice(-19, -1)}
"""Three minutes of looks each. The very last may have seen the run end."""
NAPS, DOUBLES, IN_POOL, COMMANDS, MAPPED = 40, 200, 10, 10, 200
HANDOVERS = 8
"""Enough that every worker has used the store, and every node's store has met all others, within the warm-up."""


def steady(scratch: Path) -> dict[str, list[float]]:
    looks = []
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(in_a_job, job, scratch, NODES, CORES)
        while not wait([running], LOOK_SECONDS).done:
            if (scratch / "measuring").exists():
                looks.append(_look())
    tasks, calls = running.result()
    check(True, len(looks) > SECONDS / LOOK_SECONDS / 2)
    figures = {"tasks": tasks, "calls": calls}
    for what in ("threads", "descriptors", "MB"):
        for role in looks[0]:
            levels = {when: statistics.median(look[role][what] for look in looks[part]) for when, part in PARTS.items()}
            if role == "all":
                figures |= {f"{what} {when}": level for when, level in levels.items()}
            elif gained := levels["at last"] - levels["at first"]:
                figures[f"{what} gained: {role}"] = gained
    return {name: [figure] for name, figure in figures.items()}


def _look() -> dict[str, dict[str, float]]:
    roles = by_role(psutil.Process().children(recursive=True))
    look = {role: footprint(processes) for role, processes in roles.items()}
    memories = {Path(f"/proc/{one.pid}/root/dev/shm") for one in roles["relays"]}
    in_files = sum(psutil.disk_usage(str(memory)).used for memory in memories)
    look["files in memory"] = {"bytes": in_files, "threads": 0, "descriptors": 0}
    look["all"] = {what: sum(one[what] for one in look.values()) for what in ("bytes", "threads", "descriptors")}
    return {role: figures | {"MB": figures["bytes"] / 1e6} for role, figures in look.items()}


class Doubler:
    def __call__(self, batch: list[int]) -> list[int]:
        return [2 * number for number in batch]


def nap(number: int) -> int:
    time.sleep(0.2)
    print("task", number)
    return int(rh.context().service("doubler").call(number))


def save(number: int) -> int:
    here = rh.context()
    here.heartbeat(number)
    here.checkpoint.save(1, np.full(1000, number))
    return int(here.comm.allreduce(number))


def hand_over(number: int) -> int:
    here = rh.context()
    here.store.put(key := uuid4().hex, np.full(50_000, number))
    return int(here.submit(take, key).result())


def take(key: str) -> int:
    store = rh.context().store
    first = store.get(key)[0]
    store.delete(key)
    return int(2 * first)


def double(number: int) -> int:
    return 2 * number


def job() -> tuple[int, int]:
    """How many tasks and model calls there were while it was measured."""
    policies = [Watchdog(stall=120), PowerBudget("1 MW", node_watts=100, core_watts=10)]
    with rh.Session("run", policies=policies, serve=True) as session, rh.connect("run") as remote:
        model = session.start(rh.Service("doubler", model=Doubler, replicas=2))
        session.start(rh.Service("pool", runtime="dask", replicas=2))
        tasks = [rh.Task(function=nap)] * NAPS + [rh.Task(function=double)] * DOUBLES
        tasks += [rh.Task(function=hand_over)] * HANDOVERS + [rh.Task(function=double, runtime="pool")] * IN_POOL
        gang, command = rh.Task(function=save, ranks=2), rh.Task(shell="echo $((2 * $1))")
        began, turns = time.monotonic(), 0
        for number in count():
            check([2 * number] * 2, session.submit(gang, number).result())
            futures = [session.submit(task, number) for task in tasks] + [remote.submit(double, number)]
            commands = [session.submit(command, number) for _ in range(COMMANDS)]
            results = [*model.map([number] * MAPPED), *(future.result() for future in futures)]
            check({2 * number}, {*results, *(int(future.result().stdout) for future in commands)})
            time.sleep(TURN_SECONDS - (elapsed := time.monotonic() - began) % TURN_SECONDS)
            if elapsed > WARM_UP_SECONDS + SECONDS:
                break
            if elapsed > WARM_UP_SECONDS:
                Path("measuring").touch()
                turns += 1
        Path("measuring").unlink()
    return turns * (len(futures) + len(commands) + HANDOVERS + 1), turns * (NAPS + MAPPED)
