"""`rhapsody sbatch`."""

import os
import shlex
import sys
import time
from pathlib import Path

from rhapsody.cli.files import is_workflow
from rhapsody.errors import SpecError
from rhapsody.messages.allocation import GPU_UNITS, Shape
from rhapsody.slurm.batch import Batch, render
from rhapsody.slurm.options import Option, parse_option
from rhapsody.slurm.profile import Profile, load_profile, parse_minutes
from rhapsody.slurm.request import format_minutes, job_options
from rhapsody.slurm.submit import overruling_variables, submit
from rhapsody.specs.units import count


def write_job(
    file: Path,
    arguments: list[str],
    *,
    site: str,
    nodes: int,
    limit: str,
    max_jobs: int,
    queue: dict[str, str | None],
    options: list[str],
    run_dir: Path | None,
    fresh: bool,
    submits: bool,
) -> None:
    profile = load_profile(site)
    try:
        minutes = parse_minutes(limit)
    except ValueError as error:
        raise SpecError(f"--time: {error}") from None
    wishes = [_option(f"--{name}", f"--{name}={value}") for name, value in queue.items() if value]
    wishes += [_option("--option", option) for option in options]
    chosen = job_options(profile, file.stem, nodes, minutes, wishes, max_jobs)
    _check_file(file, arguments, profile, nodes)
    run_dir = Path(os.path.expanduser(run_dir or _new_run_dir(file))).absolute()
    _check_run_dir(run_dir)
    script = render(Batch(file, arguments, run_dir, fresh, max_jobs, profile, chosen))
    if profile.untested:
        _say(f"the profile {profile.site.name} has never run on its machine. Try `rhapsody doctor` in a job there")
    if not submits:
        for name in overruling_variables(chosen):
            _say(f"{name} is set, and sbatch would let it overrule this script. Unset it before you submit")
        sys.stdout.buffer.write(script.encode())
        return
    job = submit(script, chosen)
    print(f"Submitted batch job {job}", flush=True)
    chain = f", in up to {max_jobs} jobs" if max_jobs > 1 else ""
    folder = shlex.quote(str(run_dir))
    _say(f"{count(nodes, 'node')} for {format_minutes(minutes)}{chain}. To resume it later, add --run-dir {folder}")


def _say(text: str) -> None:
    print(f"rhapsody: {text}", file=sys.stderr)


def _option(flag: str, text: str) -> Option:
    try:
        return parse_option(text)
    except ValueError as error:
        raise SpecError(f"{flag}: {error}") from None


def _check_file(file: Path, arguments: list[str], profile: Profile, nodes: int) -> None:
    """A mistake is cheaper here than after a day in the queue."""
    if is_workflow(file):
        from rhapsody.cli.flow import read_flow

        for (shape, _), (step, _, _) in read_flow(file, arguments).sizes.items():
            if not _fits(shape, profile, nodes):
                node = f"{count(profile.cores, 'core')} and {count(profile.gpus, 'GPU')}"
                _say(f"{file}:{step.node.line}: {step.name!r} will not fit on {count(nodes, 'node')} of {node}")
        return
    try:
        compile(file.read_bytes(), file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError) as error:
        line, cause = getattr(error, "lineno", None) or 1, getattr(error, "msg", error)
        raise SpecError(f"{file}:{line}: {cause}. Give a Python script, or a workflow file named *.yaml") from None


def _fits(shape: Shape, profile: Profile, nodes: int) -> bool:
    """Only worth a warning, since another partition may have other nodes than the profile."""
    if not profile.cores:
        return True
    room = [profile.cores // max(shape.cores, 1), shape.ranks_per_node or shape.ranks or 1]
    room += [profile.gpus * GPU_UNITS // shape.gpu_units] if shape.gpu_units else []
    return min(room) * nodes >= (shape.ranks or 1)


def _new_run_dir(file: Path) -> Path:
    return Path("rhapsody-runs", f"{file.stem}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")


def _check_run_dir(run_dir: Path) -> None:
    nearest = next(folder for folder in (run_dir, *run_dir.parents) if folder.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise SpecError(f"cannot keep the run in {run_dir}: {nearest} is not a writable folder. Change --run-dir")
