"""Langevin dynamics of the Lennard-Jones fluid. Each MPI rank moves its share of the atoms."""

from __future__ import annotations

from itertools import product
from typing import TYPE_CHECKING

import numpy as np

from fluid import Array, Run, pairs

if TYPE_CHECKING:  # importing MPI starts it, which only the ranks should do
    from mpi4py import MPI

CELLS = 4  # 256 atoms: the smallest fcc box that is two cutoffs wide at liquid densities
TIMESTEP = 0.005
FRICTION = 5.0
MELTING_TEMPERATURE = 3.0
STEPS_PER_FRAME = 25
BLOCK = 32  # atoms at a time: larger temporary arrays cost more in page faults than in arithmetic


def fcc_lattice() -> Array:
    """The sites of a face-centred cubic crystal in the unit cube."""
    sites = [site for site in product(range(2 * CELLS), repeat=3) if sum(site) % 2 == 0]
    lattice: Array = np.array(sites) / (2 * CELLS)
    return lattice


def forces(mine: Array, everyone: Array, box: float) -> Array:
    apart, inverse_r2 = pairs(mine, everyone, box)
    inverse_r6 = inverse_r2 * inverse_r2 * inverse_r2
    force: Array = np.einsum("kij,ij->ik", apart, 24 * inverse_r2 * inverse_r6 * (2 * inverse_r6 - 1))
    return force


def simulate(comm: MPI.Comm, run: Run) -> Array:
    """Return the trajectory of this rank's atoms. The number of ranks must divide the number of atoms."""
    lattice = fcc_lattice()
    box = (len(lattice) / run.density) ** (1 / 3)
    everyone = box * lattice
    mine = np.split(everyone, comm.size)[comm.rank].copy()
    velocities = np.zeros_like(mine)
    rng = np.random.default_rng([run.seed, comm.rank])
    damping = np.exp(-FRICTION * TIMESTEP)

    def advance(steps: int, temperature: float) -> Array:
        nonlocal mine, velocities
        noise = np.sqrt(temperature * (1 - damping**2))
        for _ in range(steps):  # the BAOAB scheme, with the two half kicks as one
            comm.Allgather(mine, everyone)
            for start in range(0, len(mine), BLOCK):
                block = slice(start, start + BLOCK)
                velocities[block] += TIMESTEP * forces(mine[block], everyone, box)
            mine += TIMESTEP / 2 * velocities
            velocities = damping * velocities + noise * rng.standard_normal(mine.shape)
            mine += TIMESTEP / 2 * velocities
        return mine.astype(np.float32)

    advance(200, MELTING_TEMPERATURE)  # a cold crystal can outlast the run
    advance(400, run.temperature)
    return np.array([advance(STEPS_PER_FRAME, run.temperature) for _ in range(run.frames)])
