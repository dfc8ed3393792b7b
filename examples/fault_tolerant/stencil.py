"""Heat spreads over a plate, whose rows are shared out among MPI ranks. The marked lines make it fault tolerant."""

import hashlib
import sys

import numpy as np

import rhapsody as rh
from rhapsody.policies import Watchdog

SIDE, RATE, SAVE_EVERY = 384, 0.2, 200


@rh.task(ranks=(1, 4), retries=2)  # fault tolerance: any size that fits will do
def solve(steps: int) -> tuple[str, float] | None:
    from mpi4py.MPI import PROC_NULL

    here = rh.context()
    comm, rows = here.comm, np.array_split(np.arange(SIDE), here.size)[here.rank]
    above = here.rank - 1 if here.rank else PROC_NULL
    below = here.rank + 1 if here.rank + 1 < here.size else PROC_NULL
    wave = np.sin(np.pi * np.arange(1, SIDE + 1) / (SIDE + 1))
    plate = np.zeros((len(rows) + 2, SIDE + 2))  # with a cold rim, or the neighbours' rows
    inner = plate[1:-1, 1:-1]
    inner[:], done = np.outer(wave[rows], wave), 0

    if saved := here.checkpoint.restore():  # fault tolerance
        done, inner[:] = saved[0], saved[1].array
    for step in range(done + 1, steps + 1):
        comm.Sendrecv(plate[1], above, recvbuf=plate[-1], source=below)
        comm.Sendrecv(plate[-2], below, recvbuf=plate[0], source=above)
        inner += RATE * (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:] - 4 * inner)
        here.heartbeat(step)  # fault tolerance
        if step % SAVE_EVERY == 0:
            here.checkpoint.save(step, rh.Shard(inner, offset=(rows[0], 0), shape=(SIDE, SIDE)))  # fault tolerance

    if not (blocks := comm.gather(inner)):
        return None
    field = np.vstack(blocks)
    exact = np.outer(wave, wave) * np.exp(-2 * RATE * steps * (np.pi / (SIDE + 1)) ** 2)
    return hashlib.sha256(field.tobytes()).hexdigest()[:16], float(np.abs(field - exact).max())


if __name__ == "__main__":
    with rh.Session(policies=[Watchdog(stall=30)]) as s:  # fault tolerance
        digest, error = s.submit(solve, int(sys.argv[1]) if sys.argv[1:] else 20_000).result()[0]
    print(f"field {digest}, off the exact solution by {error:.1e}")
    sys.exit(error > 1e-5)
