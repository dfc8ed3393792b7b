"""What the simulations and their analysis agree on. Everything is in reduced Lennard-Jones units."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.floating]

CUTOFF = 3.0


class Run(NamedTuple):
    """A simulation to do. Its result is an array of positions, indexed by frame, atom and axis."""

    temperature: float
    density: float
    frames: int
    seed: int


def pairs(some: Array, everyone: Array, box: float) -> tuple[Array, Array]:
    """Separations by axis to the nearest periodic image, and 1/r² (0 for pairs that do not interact)."""
    # Axis first and single precision, because NumPy is then several times faster.
    a, b = (np.ascontiguousarray(x.T, dtype=np.float32) for x in (some, everyone))
    apart = a[:, :, None] - b[:, None, :]
    for axis in apart:
        axis -= box * np.rint(axis / box)
    r2 = np.einsum("kij,kij->ij", apart, apart)
    r2[r2 == 0] = np.inf  # an atom and itself
    return apart, (r2 < CUTOFF**2) / r2


def measure(run: Run, trajectory: Array, frame: int) -> tuple[float, float]:
    """Potential energy per atom and pressure of one frame, with tail corrections for the cutoff."""
    positions, rho = trajectory[frame], run.density
    atoms = len(positions)
    _, inverse_r2 = pairs(positions, positions, (atoms / rho) ** (1 / 3))
    attraction = inverse_r2 * inverse_r2 * inverse_r2
    r6, r12 = (float(x.sum()) / 2 / atoms for x in (attraction, attraction**2))  # each pair came twice
    r6 += 2 * np.pi * rho / (3 * CUTOFF**3)
    r12 += 2 * np.pi * rho / (9 * CUTOFF**9)
    return 4 * (r12 - r6), rho * (run.temperature + 8 * (2 * r12 - r6))
