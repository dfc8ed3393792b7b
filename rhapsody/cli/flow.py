"""`rhapsody run` for a workflow file."""

import sys
from io import TextIOWrapper
from pathlib import Path

from rhapsody.errors import SpecError
from rhapsody.workflow import Workflow, load


def read_flow(file: Path, arguments: list[str], may_be_empty: bool = False) -> Workflow:
    if arguments:
        raise SpecError(f"a workflow file takes no arguments, but got {arguments[0]!r}. Put values in its for_each")
    workflow = load(file, may_be_empty)
    for note in workflow.notes:
        print(f"rhapsody: {note}", file=sys.stderr)
    return workflow


def run_flow(file: Path, arguments: list[str], dry_run: bool) -> int:
    workflow = read_flow(file, arguments)
    if dry_run:
        from rhapsody.workflow.preview import preview

        if isinstance(sys.stdout, TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        sys.stdout.writelines(f"{line}\n" for line in preview(workflow))
        return 0
    from rhapsody.workflow.running import run

    return 0 if run(workflow) else 1
