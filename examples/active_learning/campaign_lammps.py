"""The campaign of campaign.py, with LAMMPS as the simulation. It needs `lmp` on PATH."""

import sys
from concurrent.futures import Future
from pathlib import Path

import numpy as np

import loop
import rhapsody as rh
from fluid import CUTOFF, Array, Run

lammps = rh.Task(
    command=["lmp", "-in", "in.fluid"],
    inputs=[str(Path(__file__).resolve().with_name("in.fluid"))],
    sandbox=True,  # a folder for each simulation, since they all write frames.xyz
    ranks=2,
)


def read_frames(done: rh.Completed) -> Array:
    lines = (done.workdir / "frames.xyz").read_text().splitlines()
    atoms = int(lines[0])
    positions = np.loadtxt([line for line in lines if line.startswith("Ar ")], usecols=(1, 2, 3))
    return positions.reshape(-1, atoms, 3)


def simulate(s: rh.Session, run: Run, ranks: int) -> Future[Array]:
    variables = {**run._asdict(), "cutoff": CUTOFF}
    args = [word for name, value in variables.items() for word in ("-var", name, str(value))]
    done = s.submit(lammps.options(ranks=ranks), *args)  # arguments extend the command line
    return s.submit(read_frames, done)


with rh.Session() as s:
    passed = loop.campaign(s, simulate)
sys.exit(0 if passed else 1)
