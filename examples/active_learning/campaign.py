"""Learn the equation of state of the Lennard-Jones fluid from as few MPI simulations as possible.

This file says how a state point is simulated. loop.py decides which ones are.
"""

import sys
from concurrent.futures import Future

import numpy as np

import loop
import md
import rhapsody as rh
from fluid import Array, Run


@rh.task(ranks=2)
def dynamics(run: Run) -> Array:
    return md.simulate(rh.context().comm, run)


def join(by_rank: list[Array]) -> Array:
    """A function with ranks gives a list by rank, and each rank recorded only its own atoms."""
    return np.concatenate(by_rank, axis=1)


def simulate(s: rh.Session, run: Run, ranks: int) -> Future[Array]:
    by_rank = s.submit(dynamics.options(ranks=ranks), run)
    return s.submit(join, by_rank)  # a future as argument is a dependency, and arrives as its value


with rh.Session() as s:  # the Slurm allocation if there is one, or else this machine
    passed = loop.campaign(s, simulate)
sys.exit(0 if passed else 1)
