"""The order of the checks. Each goes on with as much as those before it have left working."""

import io
import os
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

from rhapsody.doctor import folder
from rhapsody.doctor.findings import Finding, after, cut_short
from rhapsody.doctor.gpus import check_gpus
from rhapsody.doctor.job import Scope, check_job, check_site
from rhapsody.doctor.mpi import check_mpi
from rhapsody.doctor.nodes import check_limits, check_nodes, usable
from rhapsody.doctor.patience import Budget
from rhapsody.doctor.start import start_session
from rhapsody.doctor.survey import survey
from rhapsody.doctor.trials import check_ray, check_tasks


def examine(run_dir: Path, budget: Budget, note: Callable[[Path], object]) -> Iterator[Finding]:
    scope, cwd = Scope(), os.getcwd()
    yield from check_job(scope, budget)
    yield check_site()

    tried = folder.prepare(run_dir, note, budget.share(0.15))
    place = tried.path if isinstance(tried, folder.TriedFolder) else None
    found = survey(scope.here, scope.others, place, cwd, budget.share(0.3))
    yield from check_nodes(found, scope.here, cwd)
    yield from check_limits(found.answers, scope.job.cpus if scope.job else {})
    scope.narrow(usable(found, scope.here))

    if isinstance(tried, Finding):
        yield tried
    else:
        troubled = folder.troubles(tried, found, budget.share(0.1))
        yield from folder.check_folder(run_dir, tried, found, troubled, scope.here)
        place = None if troubled else place
    place = place or _stand_in(scope, cwd, note, budget)
    if place and any(answer.cwd for answer in found.answers.values()):
        os.chdir(place)

    if place is None:
        yield from (Finding(check, "skipped", "it needs a folder to run in") for check in after(folder.CHECK))
    else:
        yield from _try_a_session(scope, place, budget)


def _try_a_session(scope: Scope, place: Path, budget: Budget) -> Iterator[Finding]:
    sys.stderr = said = io.StringIO()  # where a session gives its notices
    if not (session := (yield from start_session(scope, place, budget))):
        yield from (Finding(check, "skipped", "it needs a session") for check in after("session"))
        return
    for notice in re.findall(r"(?m)^rhapsody: (.*)", said.getvalue()):
        cause, _, advice = notice.partition(". ")
        yield Finding("session", "warning", cause, advice)
    trials = {
        "tasks": check_tasks(session, budget),
        "gpus": check_gpus(session, scope.gpus, budget),
        "ray": check_ray(session, budget),
        # Last, since ranks that hang can be slow to give their cores back.
        "mpi": check_mpi(session, scope.job is not None, budget),
    }
    for check, trial in trials.items():
        findings = list(trial)
        # Whatever fails then is not the fault of what was tried.
        if lost := re.search(r"lost node (\S+): .*", said.getvalue()):
            fix = f"Submit again with --exclude={lost[1]}, and tell your site"
            yield from cut_short([check, *after(check)], f"the session has {lost[0]}", fix)
            return
        yield from findings


def _stand_in(scope: Scope, cwd: str, note: Callable[[Path], object], budget: Budget) -> Path | None:
    """A folder in place of a run directory that will not do. If none is shared, this node goes on alone."""
    local = None
    for candidate in dict.fromkeys([cwd, os.path.expanduser("~"), *_temporary()]):
        tried = folder.prepare(Path(candidate), note, budget.share(0.05))
        if isinstance(tried, folder.TriedFolder):
            if not scope.others:
                return tried.path
            found = survey(scope.here, scope.others, tried.path, cwd, budget.share(0.15))
            if not (found.silent or found.broken or folder.troubles(tried, found, budget.share(0.05))):
                return tried.path
            local = tried.path
    scope.narrow([])
    return local


def _temporary() -> list[str]:
    with suppress(FileNotFoundError):
        return [tempfile.gettempdir()]
    return []
