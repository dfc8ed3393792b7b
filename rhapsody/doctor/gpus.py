"""Whether each GPU task sees exactly its own device, and a task without one sees none."""

import os
from collections.abc import Iterator, Mapping

from rhapsody.doctor import driver
from rhapsody.doctor.errands import View, view
from rhapsody.doctor.findings import Finding, brief, failure, per_cause
from rhapsody.doctor.patience import Budget
from rhapsody.doctor.trials import NODE_FIX, one_for_each_node, together
from rhapsody.node.enforce import GPU_MASKS
from rhapsody.node.gpus import CUDA
from rhapsody.session.session import Session
from rhapsody.specs.task import Task
from rhapsody.specs.units import count

_DRIVER_FIX = "Load the module that suits the node's driver. If nvidia-smi or rocm-smi fails there too, tell your site"
_UNSEEN_FIX = "Do not set GPU masks in your scripts, and ask Slurm for GPUs with --gpus-per-node"
_LEAK_FIX = "Something changes the GPU masks in tasks. Look for a sitecustomize.py, a .pth file or an LD_PRELOAD"


def check_gpus(session: Session, slurm_gpus: Mapping[str, int] | None, budget: Budget) -> Iterator[Finding]:
    """`slurm_gpus` is what the job has on each node, by Slurm's account."""
    nodes, patience = session.allocation.nodes, Budget(budget.share(0.4))
    # Slurm counts a card as one where a mask may name its tiles, so more are no fault.
    missing = {
        node.name: f"the job has {count(given, 'GPU')} there, but the run found {node.gpus}"
        for node in nodes
        if (given := (slurm_gpus or {}).get(node.name, 0)) > node.gpus
    }
    findings = list(per_cause("gpus", "failed", missing, _UNSEEN_FIX))
    if not (total := sum(node.gpus for node in nodes)):
        yield from findings or [_without_gpus(slurm_gpus is not None, patience)]
        return
    holders = sum(min(node.gpus, node.cores) for node in nodes)
    task, whole = Task(function=view, gpus=1), one_for_each_node(session, function=view)
    try:
        views = together(session, [(task, patience.share(0.45))] * holders, patience.share(0.7))
        blind = together(session, [(filler, patience.share(0.6)) for filler in whole], patience.share(1))
    except Exception as error:
        yield from [*findings, failure("gpus", "a task on each GPU did not run", error, NODE_FIX)]
        return
    findings += judge(views, blind)
    tried = count(total, "GPU") if holders == total else f"{holders:,} of {total:,} GPUs, for want of cores,"
    masks = " or ".join(sorted({seen.mask for seen in views}))
    drivers = " and ".join(sorted({seen.sight.driver for seen in views} - {""}))
    proof = f"The {drivers} driver agrees" if drivers else "There is no driver to confirm it"
    summary = f"tasks on {tried} on {brief(seen.node for seen in views)} each saw only their own in {masks}. {proof}"
    yield from findings or [Finding("gpus", "ok", summary)]


def judge(holders: list[View], others: list[View]) -> Iterator[Finding]:
    causes: dict[str, dict[str, str]] = {_DRIVER_FIX: {}, _UNSEEN_FIX: {}, _LEAK_FIX: {}}
    taken: set[tuple[str, str, str]] = set()
    for node, mask, ids, sight in holders:
        own = {(node, "id", gpu) for gpu in ids} | {(node, "device", device) for device in sight.devices}
        if sight.error:
            causes[_DRIVER_FIX][node] = f"the {sight.driver} driver does not work: {sight.error}"
        elif len(ids) != 1 or len(sight.devices) > 1:
            causes[_LEAK_FIX][node] = f"a task that holds 1 GPU sees {max(len(ids), len(sight.devices))}"
        elif sight.driver and not sight.devices:
            causes[_UNSEEN_FIX][node] = f"the {sight.driver} driver sees no device under {mask}={ids[0]}"
        elif own & taken:
            causes[_LEAK_FIX][node] = "two tasks that each hold a GPU see the same one"
        taken |= own
    for node, _, ids, sight in others:
        if ids or sight.devices:
            causes[_LEAK_FIX].setdefault(node, f"a task that holds no GPU sees {max(len(ids), len(sight.devices))}")
    for fix, by_node in causes.items():
        yield from per_cause("gpus", "failed", by_node, fix)


def _without_gpus(in_job: bool, patience: Budget) -> Finding:
    if in_job:
        return Finding("gpus", "skipped", "the job has none. Slurm gives them with --gpus-per-node")
    if hidden := [mask for mask in GPU_MASKS if mask in os.environ]:
        return Finding("gpus", "skipped", f"{' and '.join(hidden)} names none")
    sight = driver.ask(CUDA, patience.share(0.7))
    if sight.error:
        return Finding("gpus", "failed", f"the {sight.driver} driver does not work: {sight.error}", _DRIVER_FIX)
    if sight.devices:
        summary = f"the {sight.driver} driver sees {count(len(sight.devices), 'GPU')}, but Rhapsody found none"
        ids = ",".join(map(str, range(len(sight.devices))))
        return Finding("gpus", "failed", summary, f"Put nvidia-smi on PATH, or export {CUDA}={ids}")
    return Finding("gpus", "skipped", "this machine has none")
