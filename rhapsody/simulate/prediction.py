"""A workload on an allocation of one size."""

from msgspec import Struct

from rhapsody.errors import SpecError
from rhapsody.messages.allocation import GPU_UNITS, NodeInfo
from rhapsody.messages.power import Rating
from rhapsody.simulate.simulation import Simulation
from rhapsody.simulate.workload import Workload

_ENDLESS_MEMORY = 1 << 62


class Prediction(Struct, kw_only=True):
    """As `rhapsody simulate --json` prints it. Times are seconds, and shares are from 0 to 1."""

    version: int = 1
    nodes: int
    cores: int
    gpus: int
    tasks: int = 0
    makespan: float | None = None
    utilization: float | None = None
    gpu_utilization: float | None = None
    mean_wait: float | None = None
    mean_bounded_slowdown: float | None = None
    node_hours: float | None = None
    joules: float | None = None
    over_budget: float | None = None
    left_out: dict[str, int]
    notes: list[str]
    refusal: str = ""
    """Why the run cannot take place at this size."""


def nodes_of(many: int, cores: int, gpus: int, memory: int | None = None) -> list[NodeInfo]:
    threads, ids = tuple((core,) for core in range(cores)), tuple(map(str, range(gpus)))
    return [NodeInfo(f"n{number}", threads, ids, memory or _ENDLESS_MEMORY) for number in range(1, many + 1)]


def predict(workload: Workload, nodes: list[NodeInfo], rating: Rating) -> Prediction:
    cores, gpus = len(nodes[0].cores), len(nodes[0].gpus)
    left_out, notes = workload.left_out.copy(), workload.notes.copy()
    result = Prediction(nodes=len(nodes), cores=cores, gpus=gpus, left_out=left_out, notes=notes)
    try:
        run = Simulation(nodes, workload.policies, rating, workload.is_measured, workload.services_watts)
        run.play(workload.steps)
        run.run()
    except SpecError as error:
        result.refusal = str(error)
        return result
    figures = run.figures
    left_out.update(figures.left_out)
    if not figures.done:
        result.refusal = f"no task fits: {figures.first_refusal}"
        return result
    notes += filter(None, [figures.first_refusal, *run.notices])
    progress, result.tasks, result.makespan = run.core.progress(run.now), figures.done, run.now
    result.mean_wait = figures.waits / figures.done
    result.mean_bounded_slowdown = figures.slowdowns / figures.done
    result.node_hours = len(nodes) * run.now / 3600
    result.utilization = progress.core_seconds / (progress.core_seconds_offered or 1)
    if gpus:
        result.gpu_utilization = run.gpu_unit_seconds() / GPU_UNITS / (gpus * len(nodes) * run.now or 1)
    if run.grid:
        result.joules = run.grid.joules
        result.over_budget = run.grid.seconds_over / (run.now or 1) if run.core.budget else None
    return result
