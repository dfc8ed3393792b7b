"""Where a session keeps its run."""

import os
import sys
import time
from itertools import count
from pathlib import Path

from rhapsody.errors import SpecError
from rhapsody.slurm.job import job_id

_unnamed = count(1)


def script_name() -> str:
    return Path(getattr(sys.modules["__main__"], "__file__", None) or "python").stem.strip("<>")


def make_run_dir(given: str | os.PathLike[str] | None) -> Path:
    path = Path(os.path.expanduser(given)) if given is not None else _default()
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SpecError(f"cannot use {path} as the run directory: {error.strerror}") from None
    return path.absolute()


def _default() -> Path:
    """Inside Slurm the name is the same each time the job runs the script."""
    number = next(_unnamed)
    if named := os.environ.get("RHAPSODY_RUN_DIR"):
        return Path(named if number == 1 else f"{named.rstrip(os.sep)}-{number}")
    job = job_id(os.environ)
    which = f"job{job}" if job else f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    return Path("rhapsody-runs", f"{script_name()}-{which}-{number}")
