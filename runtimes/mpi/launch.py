"""The command line that starts a program's ranks on exactly their grant."""

import os
import shutil
from pathlib import Path

from rhapsody.errors import SpecError
from rhapsody.messages.allocation import Place
from rhapsody.messages.tasks import Run
from rhapsody.node.enforce import slot_variables
from rhapsody.runtimes.mpi import families, rank
from rhapsody.runtimes.mpi.families import Family, Library
from rhapsody.slurm import srun


def launch_command(run: Run, argv: list[str], env: dict[str, str], place: Place) -> tuple[list[str], dict[str, str]]:
    """Blocks while it looks at programs that it has not seen before."""
    mpi = run.template.mpi
    linked = families.of_mpi4py(env) if run.template.function else families.linked_with(argv, env)
    launcher = None
    if mpi and not families.named(mpi):
        launcher = shutil.which(os.path.join(run.template.workdir, mpi) if os.sep in mpi else mpi, path=env.get("PATH"))
        if launcher is None:
            raise SpecError(f"the launcher mpi={mpi!r} does not exist or is not executable")
    chosen = families.of_launcher(launcher) if launcher else families.named(mpi) if mpi else None
    use_srun = place.slurm_gpus is not None and launcher is None
    # MPIs can be built for other plug-ins than their usual one, so a plug-in named outright is taken at its word.
    plugin = mpi if use_srun and mpi not in ("mpich", "openmpi") else None
    if linked and chosen and chosen is not linked.family and not plugin:
        raise SpecError(f"mpi={mpi!r} would start serial copies of a program that is linked with {linked.path}")
    library = linked or (None if mpi else families.of_mpi4py(env))
    family = chosen or (library.family if library else None)
    if use_srun:
        prefix = _srun(run, place, plugin or (family.plugin if family else None))
    else:
        prefix = _mpiexec(run, launcher, family, library, env)
        # Launchers that see a job would spread over its nodes, or start steps of their own.
        env = {name: value for name, value in env.items() if not name.startswith("SLURM_")}
    # Launchers change these, so the rank sets them last.
    kept = {name: env[name] for name in ("PATH",) if name in env}
    rows = [(slot.node, slot.cpus, kept | slot_variables(slot, run.template.env)) for slot in run.grant]
    if len({(slot.node, slot.cpus) for slot in run.grant}) < len(run.grant):
        env = {"OMPI_MCA_mpi_yield_when_idle": "1"} | env  # pinning has wrapped around, so ranks share cores
    if chosen is families.CRAY or not (mpi or family):
        wiring: tuple[str, ...] = ()
    else:
        expected = linked.family if linked else chosen if mpi else family
        wiring = expected.wiring if expected and not plugin else families.MPICH.wiring + families.OPEN_MPI.wiring
    table = rank.encode_table(argv, rows, wiring, place.scratch)
    return [*prefix, *rank.wrapper()], env | {rank.TABLE: table}


def _srun(run: Run, place: Place, plugin: str | None) -> list[str]:
    assert place.slurm_gpus is not None
    nodes = {slot.node for slot in run.grant}
    # Named by a core that no other launch holds now, so the files stay few.
    hostfile = Path(place.scratch, f"hosts-{run.grant[0].cores[0]}")
    hostfile.write_text("".join(f"{slot.node}\n" for slot in run.grant))
    gpus = min(place.slurm_gpus[node] for node in nodes) if run.template.shape.gpu_units else 0
    program, *options = srun.mpi_step(str(hostfile), len(run.grant), gpus, plugin)
    return [shutil.which(program) or program, *options]  # on our PATH, since the task's may be its own


def _mpiexec(
    run: Run, launcher: str | None, family: Family | None, library: Library | None, env: dict[str, str]
) -> list[str]:
    if len({slot.node for slot in run.grant}) > 1:
        raise SpecError(
            f"mpi={run.template.mpi!r} starts ranks on one node only. Name the MPI instead, and srun is used"
        )
    launcher = launcher or families.find_launcher(family, library, env)
    options = []
    if (family := families.of_launcher(launcher)) is families.MPICH:
        options = ["-bind-to", "none"]
    elif family is families.OPEN_MPI:
        options = [
            "--bind-to",
            "none",
            "--oversubscribe",
            *(["--allow-run-as-root"] if os.geteuid() == 0 else []),
        ]
    return [launcher, *options, "-n", str(len(run.grant))]
