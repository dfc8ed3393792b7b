"""What a run of a workflow file says about the tasks that did not get done."""

import shlex
from pathlib import Path

from rhapsody.client import failures
from rhapsody.errors import DependencyFailed, RhapsodyError
from rhapsody.specs.units import count
from rhapsody.submitting.task_future import TaskFuture
from rhapsody.workflow.loading import Workflow

_MOST_LISTED = 10
_MOST_OUTPUT_LINES = 8


def summarise(
    workflow: Workflow, futures: dict[str, list[TaskFuture]], trouble: Exception | None, run_dir: Path
) -> list[str]:
    """Empty if all is done. `trouble` is what leaving the session raised."""
    lines, first = [], None
    for name, own in futures.items():
        sweep, failed = workflow.steps[name].sweep, []
        skipped = cancelled = 0
        for row, future in zip(sweep.rows(), own, strict=False):
            if not future.done() or future.cancelled():
                cancelled += 1
            elif error := future.exception():
                if isinstance(error, DependencyFailed) and future.cause.startswith("did not run"):
                    skipped += 1
                elif getattr(error, "reason", "") not in ("walltime", "shutdown"):
                    failed.append((row, future, error))
                if error is trouble and getattr(error, "reason", "") != "shutdown":
                    trouble = None
        share = f" of {sweep.size:,}" if sweep.names else ""
        if failed:
            first = first or failed[0][1]
            lines.append(f"{name}: {count(len(failed), 'task')}{share} failed")
        for index, (row, future, error) in enumerate(failed[:_MOST_LISTED]):
            cause = (future.cause or failures.summary(error)).partition("\n")[0]
            lines.append(f"  task {future.id}{f' ({sweep.label(row)})' if row else ''} {cause}")
            if not index and isinstance(error, RhapsodyError):
                lines += [f"    {line}" for line in str(error).splitlines()[1:][-_MOST_OUTPUT_LINES:]]
        if len(failed) > _MOST_LISTED:
            lines.append(f"  and {len(failed) - _MOST_LISTED:,} more")
        if skipped:
            lines.append(f"{name}: {count(skipped, 'task')}{share} did not run, since an earlier one did not succeed")
        if cancelled:
            lines.append(f"{name}: {count(cancelled, 'task')}{share} cancelled")
    if trouble:
        lines.append(str(trouble) if isinstance(trouble, RhapsodyError) else failures.summary(trouble))
    if first:
        lines.append(f"To see a task's output: rhapsody logs {shlex.quote(str(run_dir))} {first.id}")
    return lines
