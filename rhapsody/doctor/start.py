"""Starts the session in which the doctor tries things, and shows what that has discovered."""

import signal
from collections.abc import Generator, Sequence
from dataclasses import asdict
from pathlib import Path

import psutil

from rhapsody.doctor.findings import Finding, brief, failure
from rhapsody.doctor.job import Scope
from rhapsody.doctor.patience import MORE_TIME, Budget, Late, within
from rhapsody.doctor.trials import log_tail
from rhapsody.errors import SpecError
from rhapsody.node import family
from rhapsody.session.allocation import Node
from rhapsody.session.session import Session
from rhapsody.specs.units import count, format_size

_MOST_KINDS = 4


def start_session(scope: Scope, folder: Path, budget: Budget) -> Generator[Finding, None, Session | None]:
    """Where the nodes do not come up together, this one alone can still show whether the rest works."""
    if scope.others:
        fix = f"Ray joins the nodes, so see whether `srun --overlap python -c 'import ray'` works. {MORE_TIME}"
        if session := (yield from _start(folder / "all", brief([scope.here, *scope.others]), fix, budget.share(0.6))):
            return session
        scope.narrow([])
    fix = f"Mend the findings above, and see whether nvidia-smi hangs. {MORE_TIME}"
    return (yield from _start(folder / "one", scope.here, fix, budget.share(0.5)))


def _start(run_dir: Path, where: str, fix: str, seconds: float) -> Generator[Finding, None, Session | None]:
    try:
        session = within(seconds, lambda: Session(run_dir))
    except Exception as error:
        family.end(psutil.Process().children(), signal.SIGTERM)
        finding = failure("session", f"none started on {where}", error, fix)
        if isinstance(error, SpecError):
            finding.fix = "Correct that setting"
        elif isinstance(error, Late):
            finding.detail = log_tail(run_dir)
        yield finding
        return None
    yield describe(session.allocation.nodes)
    return session


def describe(nodes: Sequence[Node]) -> Finding:
    kinds: dict[tuple[int, int, int], list[Node]] = {}
    for node in nodes:
        # Nodes of one kind differ a little in memory.
        kinds.setdefault((node.cores, node.gpus, round(node.memory / 2**30)), []).append(node)
    ranked = sorted(kinds.values(), key=len, reverse=True)
    lines = [f"{brief(node.name for node in alike)}: {_size(alike[:1])}" for alike in ranked[:_MOST_KINDS]]
    if rare := sum(map(len, ranked[_MOST_KINDS:])):
        lines.append(f"{count(rare, 'node')} of other sizes, which --json lists")
    summary, detail = f"found {count(len(nodes), 'node')} with {_size(nodes)}", "\n".join(lines * (len(nodes) > 1))
    return Finding("session", "ok", summary, detail=detail, discovered={"nodes": [asdict(node) for node in nodes]})


def _size(nodes: Sequence[Node]) -> str:
    cores, gpus = sum(node.cores for node in nodes), sum(node.gpus for node in nodes)
    return f"{count(cores, 'core')}, {count(gpus, 'GPU')} and {format_size(sum(node.memory for node in nodes))}"
