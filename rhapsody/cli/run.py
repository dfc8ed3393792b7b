"""`rhapsody run`."""

import os
import runpy
import sys
import traceback
from pathlib import Path

from rhapsody.errors import SpecError
from rhapsody.session.session import open_sessions


def run_script(script: Path, arguments: list[str], run_dir: Path | None, cores: int | None) -> int:
    """Runs the script as `python` would, and gives the exit code."""
    if not script.is_file():
        print(f"rhapsody: {script} {'is not a file' if script.exists() else 'does not exist'}", file=sys.stderr)
        return 2
    if run_dir:
        os.environ["RHAPSODY_RUN_DIR"] = str(run_dir.expanduser().absolute())
    if cores:
        os.environ["RHAPSODY_CORES"] = str(cores)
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
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != path:
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        sys.last_value = error  # as the interpreter does, which tells an open session to cancel its tasks
        if isinstance(error, KeyboardInterrupt):
            return 130
        return 2 if isinstance(error, SpecError) or (in_script and frames is None) else 1
    return 0
