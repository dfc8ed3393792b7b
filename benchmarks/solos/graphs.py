"""Three recorded workflows on 8, 32 and 128 simulated cores, against critical-path list scheduling."""

from collections import defaultdict
from heapq import heapify, heappop, heappush
from pathlib import Path

from traces import trace

from rhapsody.messages.power import Rating
from rhapsody.simulate.prediction import nodes_of, predict
from rhapsody.simulate.sources import read_workload
from rhapsody.simulate.workload import Work


def graphs(scratch: Path) -> dict[str, list[float]]:
    ratios = []
    for name in ("montage", "1000genome", "blast"):
        workload = read_workload(trace(f"{name}*.json"))
        for cores in (8, 32, 128):
            ours = predict(workload, nodes_of(1, cores, 0), Rating()).makespan
            ratios.append(ours / list_schedule(workload.works, cores))
    return {"% of that makespan, in the worst of nine cases": [100 * max(ratios)]}


def list_schedule(works: list[Work], cores: int) -> float:
    """Of tasks on one core each, of which the ready one with the longest path to the end goes first."""
    dependents, path = defaultdict(list), {}
    for work in reversed(works):
        path[work.id] = work.seconds + max((path[other.id] for other in dependents[work.id]), default=0)
        for other in work.after:
            dependents[other].append(work)
    blockers = {work.id: len(work.after) for work in works}
    heapify(ready := [(-path[work.id], work.id, work.seconds) for work in works if not work.after])
    running, now = [], 0.0
    while ready or running:
        while ready and len(running) < cores:
            _, id_, seconds = heappop(ready)
            heappush(running, (now + seconds, id_))
        now, id_ = heappop(running)
        for work in dependents[id_]:
            blockers[work.id] -= 1
            if not blockers[work.id]:
                heappush(ready, (-path[work.id], work.id, work.seconds))
    return now
