"""A compiled MPI solver asks a surrogate at every step, and this script steers it through the store."""

import sys
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rhapsody as rh

Array = NDArray[np.float64]

THRESHOLD = 0.25
DX, SECONDS_PER_ROUND = 0.5, 10.0  # as in solver.c
TOLERANCE = 0.02


class Reaction:
    """Learns the rate u (1 - u) (u - THRESHOLD) from noisy samples."""

    def __init__(self) -> None:
        chance = np.random.default_rng(0)
        u = chance.uniform(0, 1, 20_000)
        self.fit = np.polynomial.Polynomial.fit(u, u * (1 - u) * (u - THRESHOLD) + chance.normal(0, 0.002, u.size), 3)

    def __call__(self, slabs: list[Array]) -> list[Array]:
        return [self.fit(slab) for slab in slabs]


def position(s: rh.Session, solver: Future[Any], round_: int) -> float:
    """Of the front, once the solver has got that far."""
    while True:
        try:
            return float(s.store.get(f"field/{round_}", timeout=1).sum() * DX)
        except TimeoutError:
            if solver.done():
                solver.result()  # raises its cause
                raise


with rh.Session() as s:
    program = s.run_dir / "solver"
    build = s.submit(rh.Task(command=["mpicc", "-O2", Path(__file__).with_name("solver.c"), "-o", program, "-lcurl"]))
    build.result()
    s.start(rh.Service("reaction", model=Reaction, cores=0))
    solver = s.submit(rh.Task(command=[program], ranks=2))

    round_, passed = 0, True
    for diffusion in (1.0, 4.0):
        for _ in range(3):  # the front takes its new shape in the first two
            before = position(s, solver, round_)
            s.store.put(f"diffusion/{round_}", np.array([diffusion]))
            round_ += 1
        speed = (position(s, solver, round_) - before) / SECONDS_PER_ROUND
        exact = (2 * diffusion) ** 0.5 * (0.5 - THRESHOLD)  # Huxley's travelling wave
        is_close = abs(speed / exact - 1) < TOLERANCE
        print(f"D = {diffusion}: the front moves at {speed:.4f}, exactly {exact:.4f}: {'ok' if is_close else 'WRONG'}")
        passed &= is_close
    s.store.put(f"diffusion/{round_}", np.array([0.0]))
sys.exit(0 if passed else 1)
