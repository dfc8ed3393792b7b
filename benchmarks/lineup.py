"""Who races in what, and the targets.

To enter a race, an entrant's module in entrants/ has a function of the race's name. It takes a scratch
folder and returns one figure per round.
"""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


@dataclass(frozen=True)
class Entrant:
    name: str
    module: str
    distribution: str | None  # None for the standard library
    python: Path = Path(sys.executable)


@dataclass(frozen=True)
class Race:
    name: str
    title: str
    unit: str
    entrants: Sequence[Entrant]
    targets: Mapping[Entrant, float]  # Rhapsody must be at least this many times as fast as the peer
    lower_is_better: bool = False
    also_start_ray: Sequence[Entrant] = ()  # besides the entrants that are Ray


@dataclass(frozen=True)
class Heat:
    race: Race
    entrant: Entrant

    @property
    def starts_ray(self) -> bool:
        return self.entrant.distribution == "ray" or self.entrant in self.race.also_start_ray


RHAPSODY = Entrant("rhapsody", "rhapsody_hpc", "rhapsody-hpc")
POOL = Entrant("pool", "process_pool", None)
RAY = Entrant("ray", "ray_core", "ray")
DASK = Entrant("dask", "dask_cluster", "distributed")
PARSL = Entrant("parsl", "parsl_htex", "parsl")
EXECUTORLIB = Entrant("executorlib", "executorlib_block", "executorlib")
RHAPSODY_PY = Entrant("rhapsody-py", "rhapsody_py", "rhapsody-py", ROOT / ".venv-race-rhapsody-py/bin/python")
RAY_SERVE = Entrant("ray-serve", "ray_serve", "ray")
RAY_ACTORS = Entrant("ray-actors", "ray_core", "ray")

RACES = [
    Race(
        "noop",
        "No-op functions, one future each",
        "tasks/s",
        [RHAPSODY, POOL, RAY, DASK, PARSL, EXECUTORLIB, RHAPSODY_PY],
        targets={POOL: 2},
    ),
    Race(
        "calls",
        "Calls to a trivial batched model, 256 in flight",
        "calls/s",
        [RHAPSODY, RAY_SERVE, RAY_ACTORS],
        targets={RAY_SERVE: 15},
        also_start_ray=[RHAPSODY],
    ),
    Race(
        "latency",
        "Calls to a trivial batched model, one at a time",
        "ms",
        [RHAPSODY, RAY_SERVE, RAY_ACTORS],
        targets={RAY_ACTORS: 1},
        lower_is_better=True,
        also_start_ray=[RHAPSODY],
    ),
]
HEATS = [Heat(race, entrant) for race in RACES for entrant in race.entrants]
RACE_NAMES = [race.name for race in RACES]
ENTRANT_NAMES = list(dict.fromkeys(heat.entrant.name for heat in HEATS))
NAMES = RACE_NAMES + ENTRANT_NAMES


def select(names: Sequence[str]) -> list[Heat]:
    """The heats of the named races and entrants. Naming none of a kind means all of that kind."""
    for name in names:
        if name not in NAMES:
            raise ValueError(f"no race or entrant is called {name!r}. Choose from {', '.join(NAMES)}.")
    races = [name for name in names if name in RACE_NAMES] or RACE_NAMES
    entrants = [name for name in names if name in ENTRANT_NAMES] or ENTRANT_NAMES
    heats = [heat for heat in HEATS if heat.race.name in races and heat.entrant.name in entrants]
    for name in names:
        if not any(name in (heat.race.name, heat.entrant.name) for heat in heats):
            raise ValueError(f"{name!r} has no heat with the other names. Leave it out, or name more.")
    return heats
