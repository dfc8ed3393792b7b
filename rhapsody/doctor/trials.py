"""The checks that run tasks and a service in a real session."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rhapsody.doctor import errands
from rhapsody.doctor.findings import Finding, brief, excerpt, failure, per_cause
from rhapsody.doctor.patience import MORE_TIME, Budget, Late, within
from rhapsody.errors import DependencyFailed
from rhapsody.journal import RUN_LOG
from rhapsody.session.allocation import Node
from rhapsody.session.session import Session
from rhapsody.specs.service import Service
from rhapsody.specs.task import Task
from rhapsody.specs.units import count
from rhapsody.submitting.task_future import TaskFuture

NODE_FIX = f"A node may be faulty. Submit again, with --exclude for any that is named here. {MORE_TIME}"


def together(session: Session, members: Sequence[tuple[Any, ...]], seconds: float) -> list[Any]:
    """The results of tasks that hold their grants at the same time. Late ones are ended, to make room."""
    futures: list[TaskFuture] = []

    def run() -> list[Any]:
        futures.extend(session.submit_together(members) if len(members) > 1 else [session.submit(*members[0])])
        # The others only say that they were stopped because of the one that failed.
        errors = [error for future in futures if (error := future.exception())]
        if errors:
            raise min(errors, key=lambda error: isinstance(error, DependencyFailed))
        return [future.result() for future in futures]

    try:
        return within(seconds, run)
    except Late:
        if futures:
            with suppress(Late):
                within(0.5, futures[0].terminate)
        raise


def log_tail(run_dir: Path) -> str:
    """The log goes with the doctor's folder, so what it says about a fault must be shown."""
    try:
        return excerpt(within(0.5, (run_dir / RUN_LOG).read_bytes)[-8192:].decode(errors="replace"))
    except (OSError, Late):
        return ""


def _filling(nodes: Iterable[Node]) -> list[int]:
    """Sizes of tasks that leave no core free, and so reach every node."""
    return sorted((cores for node in nodes for cores in (node.cores - 1, 1) if cores), reverse=True)


def one_for_each_node(session: Session, **fields: Any) -> list[Task]:
    """Each takes all of a node's cores."""
    sizes = sorted((node.cores for node in session.allocation.nodes), reverse=True)
    tasks = {cores: Task(cores=cores, **fields) for cores in set(sizes)}
    return [tasks[cores] for cores in sizes]


def check_tasks(session: Session, budget: Budget) -> Iterator[Finding]:
    nodes = session.allocation.nodes
    sizes = _filling(nodes)
    tasks = {cores: Task(function=errands.seat, cores=cores) for cores in set(sizes)}
    try:
        seats: list[errands.Seat] = together(session, [(tasks[cores],) for cores in sizes], budget.share(0.3))
    except Exception as error:
        yield failure("tasks", "a task on each node did not run", error, NODE_FIX)
        return
    loose, crowded = {}, {}
    taken: dict[str, set[int]] = {node.name: set() for node in nodes}
    for cores, seat in zip(sizes, seats, strict=True):
        if seat.cores > cores:
            loose[seat.node] = f"a task that holds {count(cores, 'core')} may run on {seat.cores}"
        elif seat.cores < cores or taken[seat.node] & seat.cpus:
            crowded[seat.node] = "tasks share cores, since the node has fewer than the run was told"
        taken[seat.node] |= seat.cpus
    findings = [
        *per_cause(
            "tasks",
            "failed",
            loose,
            "Something undoes the pinning. Look for taskset, numactl or a sitecustomize.py in your environment",
        ),
        *per_cause(
            "tasks", "warning", crowded, "Ask for no more CPUs than a node has, in the job and in RHAPSODY_CORES"
        ),
    ]
    summary = f"{count(len(seats), 'task')} ran on {brief(taken)}, each pinned to cores of its own"
    findings += _check_local_disks(session, budget)
    yield from findings or [Finding("tasks", "ok", summary)]


def _check_local_disks(session: Session, budget: Budget) -> list[Finding]:
    """Only a warning, since a run that stages nothing needs none."""
    tasks = one_for_each_node(session, command="true", stage=[errands.__file__])
    try:
        together(session, [(task,) for task in tasks], budget.share(0.15))
    except Exception as error:
        fix = "Set local_disk in your site's profile, or else TMPDIR, to a folder that each node has"
        finding = failure("tasks", "stage does not work", error, fix)
        finding.status = "warning"
        return [finding]
    return []


def check_ray(session: Session, budget: Budget) -> Iterator[Finding]:
    patience = Budget(budget.share(0.55))
    fix = f"See whether `python -c 'import ray'` works, and mend any finding under 'limits'. {MORE_TIME}"
    spec = Service("echo", model=errands.Echo, cores=0, restarts=0)
    try:
        service = within(patience.share(1), lambda: session.start(spec))
        _, home = within(patience.share(0.8), lambda: service.call(""))
    except Exception as error:
        finding = failure("ray", "a model service did not start", error, fix)
        finding.detail = finding.detail or log_tail(session.run_dir)
        yield finding
        return
    calls = [(task, service, patience.share(0.7)) for task in one_for_each_node(session, function=errands.call)]
    try:
        answers = dict(together(session, calls, patience.share(1)))
    except Exception as error:
        yield failure("ray", "the tasks that call a model service did not run", error, NODE_FIX)
        return
    causes = {node: f"a call to a model on {home} failed: {cause}" for node, cause in answers.items() if cause}
    fix = f"Ray needs TCP between all nodes, on any port, so ask your site about its firewall. {MORE_TIME}"
    yield from list(per_cause("ray", "failed", causes, fix)) or [
        Finding("ray", "ok", f"a model service on {home} answered calls from {brief(answers)}")
    ]
