"""`rhapsody serve`."""

from pathlib import Path

from rhapsody.cli.files import is_workflow
from rhapsody.cli.flow import read_flow
from rhapsody.cli.run import pass_on_flags
from rhapsody.errors import SpecError
from rhapsody.specs.base import InvalidFields
from rhapsody.workflow import Workflow
from rhapsody.workflow.running import run
from rhapsody.workflow.serving import Serving


def serve_directory(
    run_dir: Path, file: Path | None, cores: int | None, fresh: bool, idle: str | None, port: int | None
) -> int:
    """Gives the exit code."""
    if run_dir.is_file():
        raise SpecError(f"{run_dir} is a file. The run directory comes first, as in `rhapsody serve runs/a {run_dir}`")
    if file and not is_workflow(file):
        raise SpecError(f"{file} is not a workflow file. A script serves with Session(serve=True)")
    workflow = read_flow(file, [], may_be_empty=True) if file else Workflow(Path("serve"), Path.cwd())
    serving = workflow.serving = workflow.serving or Serving()
    flags = {name: value for name, value in (("idle", idle), ("port", port)) if value is not None}
    try:
        serving.limits = serving.limits.options(**flags)
    except InvalidFields as error:
        raise SpecError(f"--{error.problems[0][1]}") from None
    pass_on_flags(run_dir, cores, fresh)
    return 0 if run(workflow) else 1
