"""Reads what `rhapsody simulate` is given."""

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
    elif source.suffix.lower() == ".json":
        from rhapsody.simulate.sources.wfformat import read_instance as read
    elif source.suffix.lower() in (".yaml", ".yml"):
        from rhapsody.simulate.sources.flow import read_flow as read
    else:
        raise SpecError(
            f"{source} is neither a run directory, a workflow file (.yaml), a WfFormat instance (.json) nor an SWF log "
            "(.swf or .swf.gz). To simulate a script, run it once and give its run directory"
        )
    workload = read(source)
    if not workload.works:
        reasons = "".join(f". {many:,} were left out, since {why}" for why, many in workload.left_out.items())
        raise SpecError(f"{source} has no task to simulate{reasons}")
    return workload
