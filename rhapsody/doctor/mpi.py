"""Which MPI there is, and whether its ranks find each other across the nodes."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from rhapsody.doctor import errands
from rhapsody.doctor.findings import Finding, brief, excerpt, failure, per_cause
from rhapsody.doctor.patience import MORE_TIME, Budget, Late, within
from rhapsody.doctor.trials import together
from rhapsody.session.session import Session
from rhapsody.specs.task import Task
from rhapsody.specs.units import count

_ASK = (
    "import mpi4py; mpi4py.rc.initialize = False; from mpi4py import MPI; "
    "print(*MPI.get_vendor()[:1], '.'.join(map(str, MPI.get_vendor()[1]))); print(open('/proc/self/maps').read())"
)
_PLUGINS = ("pmix", "pmi2", "cray_shasta")
_LOAD = "Load your site's MPI module, or name its library with MPI4PY_LIBMPI=/path/to/libmpi.so"
_INSTALL = "On a laptop, install Rhapsody's `mpich` extra"


class Library(NamedTuple):
    name: str
    path: str


def check_mpi(session: Session, in_job: bool, budget: Budget) -> Iterator[Finding]:
    nodes = session.allocation.nodes
    library = _library(len(nodes) > 1, budget.share(0.4))
    if isinstance(library, Finding):
        yield library
        return
    # Two on a node as well, since ranks there talk through shared memory.
    per_node = min(2, *(node.cores for node in nodes))
    task = Task(function=errands.collective, ranks=per_node * len(nodes), ranks_per_node=per_node)
    findings = list(_launch(session, task, library, in_job, budget))
    if len(nodes) > 1 and Path(library.path).is_relative_to(Path(sys.prefix).resolve()):
        summary = "MPI functions use the MPI in the Python environment, which may not know the fast network"
        findings.append(Finding("mpi", "warning", summary, "Run `pip uninstall mpich`, and load your site's MPI"))
    findings[0].discovered = {"mpi": library._asdict()}
    yield from findings


def _library(across_nodes: bool, seconds: float) -> Library | Finding:
    command = [sys.executable, "-P", "-c", _ASK]
    try:
        asked = within(seconds, lambda: subprocess.run(command, capture_output=True, text=True, errors="replace"))
    except Late as error:
        return failure("mpi", "mpi4py did not load its library", error, f"{_LOAD}. {MORE_TIME}")
    if not asked.returncode:
        path = re.search(r"(?m) (/.*/libmpi(?:ch|_\w+)?\.so[.\d]*)$", asked.stdout)
        return Library(asked.stdout.partition("\n")[0], path[1] if path else "")
    words = excerpt(re.split(r"(?m)^(?=\w+Error)", asked.stderr)[-1]) or f"Python ended with code {asked.returncode}"
    reasons = re.findall(r"(?m)^(\S+): (.*)", words.partition("\n")[2])
    absent = bool(reasons) and all("libmpi" in file and "No such file" in reason for file, reason in reasons)
    if not absent or "MPI4PY_LIBMPI" in os.environ:
        return Finding("mpi", "failed", "mpi4py cannot load its MPI library", f"{_LOAD}. {_INSTALL}", words)
    if across_nodes:
        return Finding("mpi", "failed", "there is no MPI library for mpi4py, so MPI functions cannot run", _LOAD)
    if launcher := shutil.which("mpiexec"):
        summary = f"there is {launcher}, but mpi4py finds no library, so MPI functions cannot run"
        return Finding("mpi", "warning", summary, _LOAD)
    return Finding("mpi", "skipped", f"no MPI is installed, which only tasks with ranks need. {_INSTALL}")


def _launch(session: Session, task: Task, library: Library, in_job: bool, budget: Budget) -> Iterator[Finding]:
    ranks = f"{count(task._shape().ranks, 'rank')} of {library.name}"
    try:
        (results,) = together(session, [(task,)], budget.share(0.65 if in_job else 0.95))
    except Exception as error:
        fix = _plugin_fix(session, task, budget) if in_job else f"Put the mpiexec of {library.path} first on PATH"
        if isinstance(error, Late):
            fix += f". {MORE_TIME}"
        yield failure("mpi", f"{ranks} did not complete an Allreduce", error, fix)
        return
    seats: list[errands.Seat] = [seat for seat, _ in results]
    wrong = {seat.node: "an Allreduce gave a wrong sum" for seat, right in results if not right}
    loose = {seat.node: f"a rank that holds 1 core may run on {seat.cores}" for seat in seats if seat.cores > 1}
    findings = [
        *per_cause("mpi", "failed", wrong, "Use another MPI module, and tell your site"),
        *per_cause(
            "mpi", "failed", loose, "Turn off the MPI library's own binding, such as I_MPI_PIN or MV2_ENABLE_AFFINITY"
        ),
    ]
    how, where = "srun" if in_job else "mpiexec", brief(seat.node for seat in seats)
    summary = f"{ranks} ({library.path}), started by {how} on {where}, completed an Allreduce"
    yield from findings or [Finding("mpi", "ok", summary)]


def _plugin_fix(session: Session, task: Task, budget: Budget) -> str:
    """Tries the plug-ins that this Slurm has, to name one that works."""
    listed = ""
    with suppress(OSError, Late):
        shown = within(
            budget.share(0.2),
            lambda: subprocess.run(["srun", "--mpi=list"], capture_output=True, text=True, errors="replace"),
        )
        listed = shown.stdout + shown.stderr
    plugins = [plugin for plugin in _PLUGINS if re.search(rf"\b{plugin}\b", listed)]
    for left, plugin in zip(range(len(plugins), 0, -1), plugins, strict=True):
        with suppress(Exception):
            together(session, [(task.options(mpi=plugin),)], budget.share(min(0.9, 1.4 / left)))
            return f"It works under srun --mpi={plugin}. Set that as `mpi` on your tasks, or in your site profile"
    tried = f"None of Slurm's plug-ins ({', '.join(plugins)}) made it work. " if plugins else ""
    return (
        f"{tried}Load an MPI that was built for this Slurm. If the ranks start and then wait, "
        "choose their network with FI_PROVIDER, UCX_NET_DEVICES or OMPI_MCA_btl_tcp_if_include"
    )
