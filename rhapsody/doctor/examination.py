"""The order of the checks. Each goes on with as much as those before it have left working."""

import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from rhapsody.doctor import folder
from rhapsody.doctor.findings import Finding
from rhapsody.doctor.gpus import check_gpus
from rhapsody.doctor.job import Scope, check_job
from rhapsody.doctor.mpi import check_mpi
from rhapsody.doctor.nodes import check_limits, check_nodes, usable
from rhapsody.doctor.patience import Budget
from rhapsody.doctor.start import start_session
from rhapsody.doctor.survey import survey
from rhapsody.doctor.trials import check_ray, check_tasks


def examine(run_dir: Path, budget: Budget, note: Callable[[Path], object]) -> Iterator[Finding]:
    scope, cwd = Scope(), os.getcwd()
    yield from check_job(scope, budget)

    trial = folder.prepare(run_dir, note, budget.share(0.15))
    place = trial.path if isinstance(trial, folder.Trial) else None
    found = survey(scope.here, scope.others, place, cwd, budget.share(0.3))
    yield from check_nodes(found, scope.here, cwd)
    yield from check_limits(found.answers, scope.job.cpus if scope.job else {})
    scope.narrow(usable(found, scope.here))

    if isinstance(trial, Finding):
        yield trial
    else:
        troubled = folder.troubles(trial, found, budget.share(0.1))
        yield from folder.check_folder(run_dir, trial, found, troubled, scope.here)
        place = None if troubled else place
    place = place or _stand_in(scope, cwd, note, budget)
    if place and any(answer.cwd for answer in found.answers.values()):
        os.chdir(place)

    if place is None:
        yield Finding("session", "skipped", "there is no folder to run it in")
    if not (session := place and (yield from start_session(scope, place, budget))):
        for check in ("tasks", "gpus", "ray", "mpi"):
            yield Finding(check, "skipped", "it needs a session")
        return
    yield from check_tasks(session, budget)
    yield from check_gpus(session, scope.gpus, budget)
    yield from check_ray(session, budget)
    # Last, since ranks that hang can be slow to give their cores back.
    yield from check_mpi(session, scope.job is not None, budget)


def _stand_in(scope: Scope, cwd: str, note: Callable[[Path], object], budget: Budget) -> Path | None:
    """A folder in place of a run directory that will not do. If none is shared, this node goes on alone."""
    local = None
    for candidate in dict.fromkeys([cwd, os.path.expanduser("~"), *_temporary()]):
        trial = folder.prepare(Path(candidate), note, budget.share(0.05))
        if isinstance(trial, folder.Trial):
            if not scope.others:
                return trial.path
            found = survey(scope.here, scope.others, trial.path, cwd, budget.share(0.15))
            if not (found.silent or found.broken or folder.troubles(trial, found, budget.share(0.05))):
                return trial.path
            local = trial.path
    scope.narrow([])
    return local


def _temporary() -> list[str]:
    with suppress(FileNotFoundError):
        return [tempfile.gettempdir()]
    return []
