"""What each further node, and each task on another node, costs the first node. From jobs of 2 and of 16 nodes."""

import time
from collections.abc import Callable
from pathlib import Path

import psutil
from workloads import check

import rhapsody as rh
from solos.in_a_job import in_a_job
from solos.roles import by_role, footprint

FEW, MANY, CORES = 2, 16, 4
IDLE_SECONDS, NOOPS, NAPS, NAP_SECONDS = 30, 100_000, 3000, 0.3
ROLES = {"controller": "the controller", "relays": "the relay", "Ray": "Ray", "srun": "srun"}

Footprints = dict[str, dict[str, float]]


def nodes(scratch: Path) -> dict[str, list[float]]:
    jobs = []
    for size in (FEW, MANY):
        (folder := scratch / str(size)).mkdir()
        jobs.append(in_a_job(job, folder, size, CORES))
    few, many = jobs

    def per_node(phase: str, what: str, roles: object = ROLES) -> float:
        return sum(many[phase][role][what] - few[phase][role][what] for role in roles) / (MANY - FEW)

    figures = {
        f"s to {step} on {size} nodes": seen[step]
        for size, seen in ((FEW, few), (MANY, many))
        for step in ("start", "end")
    }
    for role, title in ROLES.items():
        # Many nodes are slow to start on one machine, and the first has its upkeep all that time.
        upkeep = few["idle"][role]["seconds"] / IDLE_SECONDS * (many["start"] - few["start"]) / (MANY - FEW)
        figures[f"ms of {title} for a node's start"] = 1e3 * (per_node("up", "seconds", [role]) - upkeep)
    figures["KB of the first node's memory a node"] = per_node("up", "bytes") / 1e3
    figures["descriptors of the controller a node"] = per_node("up", "descriptors", ["controller"])
    for role in ("controller", "relays", "Ray"):
        figures[f"µs a second of {ROLES[role]} for an idle node"] = (
            1e6 * per_node("idle", "seconds", [role]) / IDLE_SECONDS
        )
    for role in ("controller", "relays"):
        figures[f"µs of {ROLES[role]} for a no-op"] = 1e6 * many["noops"][role]["seconds"] / NOOPS
        figures[f"µs of {ROLES[role]} for a task that goes alone"] = 1e6 * many["naps"][role]["seconds"] / NAPS
    return {name: [figure] for name, figure in figures.items()}


def job() -> dict[str, object]:
    began = time.monotonic()
    with rh.Session("run") as session:
        seen: dict[str, object] = {"start": time.monotonic() - began, "up": _footprints()}

        def run(function: Callable[[float], object], argument: float, tasks: int) -> None:
            futures = [session.submit(function, argument) for _ in range(tasks)]
            check([None if function is time.sleep else argument] * tasks, [future.result() for future in futures])

        time.sleep(3)
        seen["idle"] = _growth(lambda: time.sleep(IDLE_SECONDS))
        if len(session.allocation.nodes) == MANY:
            run(time.sleep, 2, MANY * CORES)  # every core gets its worker
            seen["naps"] = _growth(lambda: run(time.sleep, NAP_SECONDS, NAPS))
            seen["noops"] = _growth(lambda: run(abs, 1, NOOPS))
        began = time.monotonic()
    return seen | {"end": time.monotonic() - began}


def _footprints() -> Footprints:
    """A node sees only its own processes."""
    found = by_role(psutil.process_iter())
    return {role: footprint(found[role]) for role in ROLES}


def _growth(work: Callable[[], None]) -> Footprints:
    before = _footprints()
    work()
    return {
        role: {what: now - before[role][what] for what, now in after.items()} for role, after in _footprints().items()
    }
