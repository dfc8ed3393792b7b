"""`rhapsody run`."""

import os
import runpy
import sys
import traceback
from pathlib import Path

from rhapsody.cli.files import is_workflow
from rhapsody.errors import SpecError
from rhapsody.session.leaving import OUT_OF_TIME, is_walltime
from rhapsody.session.session import open_sessions


def run_file(
    file: Path, arguments: list[str], run_dir: Path | None, cores: int | None, fresh: bool, dry_run: bool
) -> int:
    """Gives the exit code."""
    pass_on_flags(run_dir, cores, fresh)
    if is_workflow(file):
        from rhapsody.cli.flow import run_flow

        return run_flow(file, arguments, dry_run)
    if dry_run:
        raise SpecError("--dry-run takes a workflow file. A script's tasks are known only once it runs")
    return _run_script(file, arguments)


def pass_on_flags(run_dir: Path | None, cores: int | None, fresh: bool) -> None:
    if run_dir:
        os.environ["RHAPSODY_RUN_DIR"] = str(Path(os.path.expanduser(run_dir)).absolute())
    if cores:
        os.environ["RHAPSODY_CORES"] = str(cores)
    if fresh:
        os.environ["RHAPSODY_FRESH"] = "1"


def _run_script(script: Path, arguments: list[str]) -> int:
    """As `python` would."""
    path = str(script.absolute())
    sys.argv = [path, *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    in_script = True
    try:
        runpy.run_path(path, run_name="__main__")
        in_script = False
        # At exit it would be too late for their failures to change the exit code.
        for session in open_sessions.copy():
            session.__exit__(None, None, None)
    except (Exception, KeyboardInterrupt) as error:
        if is_walltime(error):
            return OUT_OF_TIME
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.last_value = error  # as the interpreter does, which tells an open session to cancel its tasks
        if isinstance(error, KeyboardInterrupt):
            return 130
        return 2 if isinstance(error, SpecError) or (in_script and frames is None) else 1
    return 0
