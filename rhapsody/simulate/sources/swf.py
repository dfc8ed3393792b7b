"""The Standard Workload Format: a batch job on each line."""

import gzip
import zlib
from collections.abc import Iterator
from functools import cache
from math import ceil, isfinite
from operator import itemgetter
from pathlib import Path

from rhapsody.errors import SpecError
from rhapsody.messages.allocation import Shape
from rhapsody.messages.tasks import Template
from rhapsody.simulate.workload import Work, Workload

_FIELDS = itemgetter(1, 3, 4, 7, 8, 11)
"""The submit time, the run time, the processors given and asked for, the estimate, and the user."""


def read_swf(path: Path) -> Workload:
    @cache
    def template_of(user: float, processors: int, estimate: float) -> Template:
        name = f"user {user:.0f}" if user >= 0 else "unknown user"
        return Template(name, "processes", "/", Shape(ranks=processors), estimate=estimate if estimate > 0 else None)

    workload, jobs, first_bad = Workload(), [], 0
    for number, line in enumerate(_lines(path), 1):
        if not (words := line.partition(";")[0].split()):
            continue
        try:
            submit, seconds, given, asked, estimate, user = fields = list(map(float, _FIELDS(words)))
        except (IndexError, ValueError):
            fields = []
        if not fields or not isfinite(sum(fields)):
            first_bad = first_bad or number
            workload.left_out[f"not a row of at least 12 numbers, as on line {first_bad}"] += 1
        elif submit < 0:
            workload.left_out["no submit time"] += 1
        elif seconds <= 0:
            workload.left_out["no run time"] += 1
        elif asked <= 0 and given <= 0:
            workload.left_out["no processors"] += 1
        else:
            jobs.append((submit, seconds, template_of(user, ceil(asked if asked > 0 else given), estimate)))
    jobs.sort(key=itemgetter(0))
    last = jobs[0][0] if jobs else 0.0
    for number, (submit, seconds, template) in enumerate(jobs, 1):
        workload.steps.append(Work(number, template, seconds, delay=submit - last))
        last = submit
    if late := sum(seconds > (template.estimate or seconds) for _, seconds, template in jobs):
        workload.notes.append(f"{late:,} of the jobs outran their estimate, and run for as long as they did")
    return workload


def _lines(path: Path) -> Iterator[str]:
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            yield from file
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise SpecError(f"{path} cannot be unpacked: {error}") from None
