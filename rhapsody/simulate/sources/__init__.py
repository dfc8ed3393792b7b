"""Reads what `rhapsody simulate` is given."""

import json
from contextlib import suppress
from pathlib import Path

from rhapsody.errors import SpecError
from rhapsody.simulate.workload import Workload


def read_workload(source: Path) -> Workload:
    ending = source.name.lower().removesuffix(".gz").rpartition(".")[2]
    if not source.exists():
        raise SpecError(f"{source} does not exist")
    if source.is_dir():
        from rhapsody.simulate.sources.run_dir import read_run as read
    elif ending == "swf":
        from rhapsody.simulate.sources.swf import read_swf as read
    elif source.suffix.lower() == ".json" and not _is_a_workflow_file(source):
        from rhapsody.simulate.sources.wfformat import read_instance as read
    elif source.suffix.lower() in (".yaml", ".yml", ".json"):
        from rhapsody.simulate.sources.flow import read_flow as read
    else:
        raise SpecError(
            f"{source} is neither a run directory, a workflow file (.yaml), a WfFormat instance (.json) nor an SWF log "
            "(.swf or .swf.gz). To simulate a script, run it once and give its run directory"
        )
    workload = read(source)
    if not workload.works:
        reasons = "".join(f". {many:,} left out: {why}" for why, many in workload.left_out.items())
        raise SpecError(f"{source} has no task to simulate{reasons}")
    return workload


def _is_a_workflow_file(source: Path) -> bool:
    with suppress(ValueError, RecursionError):  # the other reader says what is wrong
        return isinstance(document := json.loads(source.read_bytes()), dict) and "tasks" in document
    return False
