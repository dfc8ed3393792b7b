"""An MPI solver takes all that is idle, shrinks for a burst of inference, grows again, and sits out a low budget."""

import os
import sys
import time
from collections.abc import Callable

import numpy as np

import rhapsody as rh
from rhapsody.policies import Autoscale, PowerBudget

SIDE, RATE, STEPS_PER_LOOK = 128, 0.2, 10
NODE_WATTS, CORE_WATTS = 100, 20  # they stand in for sensors where there are none


def solve() -> tuple[list[tuple[int, int]], int, float] | None:
    """Heat spreads over a plate, until the script has seen enough."""
    from mpi4py.MPI import PROC_NULL

    here = rh.context()
    comm, rows = here.comm, np.array_split(np.arange(SIDE), here.size)[here.rank]
    above = here.rank - 1 if here.rank else PROC_NULL
    below = here.rank + 1 if here.rank + 1 < here.size else PROC_NULL
    wave = np.sin(np.pi * np.arange(1, SIDE + 1) / (SIDE + 1))
    plate = np.zeros((len(rows) + 2, SIDE + 2))  # with a cold rim, or the neighbours' rows
    inner = plate[1:-1, 1:-1]
    inner[:], step, sizes = np.outer(wave[rows], wave), 0, []
    if saved := here.checkpoint.restore():
        step, inner[:], sizes = saved[0], saved[1]["plate"].array, saved[1]["sizes"]
    sizes.append((step, here.size))

    while comm.bcast(here.store.get("go on") if here.rank == 0 else None):
        if comm.allreduce(here.stopping):  # all ranks must save the same step
            part = rh.Shard(inner, offset=(rows[0], 0), shape=(SIDE, SIDE))
            here.checkpoint.save(step, {"plate": part, "sizes": sizes})
            return None
        for _ in range(STEPS_PER_LOOK):
            comm.Sendrecv(plate[1], above, recvbuf=plate[-1], source=below)
            comm.Sendrecv(plate[-2], below, recvbuf=plate[0], source=above)
            inner += RATE * (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:] - 4 * inner)
        step += STEPS_PER_LOOK
        if here.rank == 0:
            here.store.put("solver", (step, here.size))
        time.sleep(0.02)  # so that a quick machine does not cool the plate to nothing

    if not (blocks := comm.gather(inner)):
        return None
    exact = np.outer(wave, wave) * (1 - 8 * RATE * np.sin(np.pi / (2 * SIDE + 2)) ** 2) ** step
    return sizes, step, float(np.abs(np.vstack(blocks) / exact - 1).max())


class Surrogate:
    def __call__(self, batch: list[int]) -> list[int]:
        time.sleep(0.05)
        return [x * x for x in batch]


def until(condition: Callable[[], object], meanwhile: Callable[[], object] = lambda: time.sleep(0.1)) -> None:
    deadline = time.monotonic() + 300
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("that took too long")
        meanwhile()


def main() -> int:
    policies = [PowerBudget("10 MW", node_watts=NODE_WATTS, core_watts=CORE_WATTS), Autoscale(down=3)]
    with rh.Session(cores=None if "SLURM_JOB_ID" in os.environ else 4, policies=policies) as s:
        most = min(sum(node.cores for node in s.allocation.nodes) - 1, SIDE)
        model = s.start(rh.Service("surrogate", model=Surrogate, replicas=(1, most), max_batch=1, priority=1))
        model.call(0)
        s.store.put("go on", True)
        solver = s.submit(rh.Task(function=solve, ranks=(1, most)))

        def ranks() -> int:
            return int(s.store.get("solver", timeout=300)[1])

        print(f"the solver starts with {ranks()} ranks", flush=True)
        until(lambda: ranks() < most and model.replicas > 1, meanwhile=lambda: list(model.map(range(100))))
        print(f"in a burst of calls, it goes on with {ranks()} beside {model.replicas} replicas", flush=True)
        until(lambda: ranks() == most)
        print(f"after the burst, it has {ranks()} again", flush=True)

        too_little = NODE_WATTS * len(s.allocation.nodes) + 1.5 * CORE_WATTS
        s.set_policy(PowerBudget({0: too_little, "6 s": "10 MW"}))
        time.sleep(2)
        before = s.store.get("solver")
        time.sleep(2)
        has_paused = s.store.get("solver") == before
        print(f"the budget falls: {solver.why()}", flush=True)
        until(lambda: s.store.get("solver") != before)
        s.store.put("go on", False)
        sizes, steps, error = solver.result()[0]

    print("ranks by step:", ", ".join(f"{size} from {step}" for step, size in sizes))
    print(f"{'paused' if has_paused else 'NOT paused'}; after {steps} steps, off the exact solution by {error:.1e}")
    return not has_paused or error > 1e-9


if __name__ == "__main__":
    sys.exit(main())
