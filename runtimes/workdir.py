"""A task's files: its sandbox, inputs, outputs and redirected streams."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from rhapsody.messages.tasks import Attempt, Template
from rhapsody.messages.values import Failure
from rhapsody.node.restart_files import newest_match


def prepare(template: Template, attempt: Attempt) -> None:
    inputs = [Path(template.workdir, path) for path in template.inputs]
    for path in inputs:
        if not path.exists():
            raise FileNotFoundError(errno.ENOENT, "No such input", str(path))
    folder = Path(attempt.sandbox or template.workdir)
    if attempt.sandbox:
        _fill_sandbox(folder, attempt.afresh, inputs, template)
    elif not folder.is_dir():
        raise _no_workdir(str(folder))
    goes_on = template.restart and newest_match(template.restart, str(folder), attempt.since)
    for stream in filter(None, (template.stdout, template.stderr)):
        (folder / stream).parent.mkdir(parents=True, exist_ok=True)
        (folder / stream).open("ab" if goes_on else "wb").close()


def enter(folder: str) -> None:
    try:
        os.chdir(folder)
    except FileNotFoundError:
        raise _no_workdir(folder) from None


def _no_workdir(folder: str) -> OSError:
    return FileNotFoundError(errno.ENOENT, "No such workdir (make it first, or use a sandbox)", folder)


def _fill_sandbox(folder: Path, afresh: bool, inputs: list[Path], template: Template) -> None:
    if afresh and folder.exists():
        # An earlier run's files must not pass for this one's, and must not be lost either.
        aside = (folder.with_name(f"{folder.name}.old{number}") for number in count(1))
        folder.rename(next(path for path in aside if not path.exists()))
    folder.mkdir(parents=True, exist_ok=True)
    for path in inputs:
        if not os.path.lexists(folder / path.name):
            (folder / path.name).symlink_to(path)
    for name, text in template.files:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        if text.startswith("#!"):
            path.chmod(path.stat().st_mode | 0o100)


@contextmanager
def redirected(template: Template) -> Iterator[None]:
    """Appends, so that both streams, and all ranks, can share a file."""
    saved = {}
    try:
        for fd, path in ((1, template.stdout), (2, template.stderr)):
            if path:
                with open(path, "ab") as file:
                    saved[fd] = os.dup(fd)
                    os.dup2(file.fileno(), fd)
        yield
    finally:
        for fd, original in saved.items():
            os.dup2(original, fd)
            os.close(original)


def missing_outputs(template: Template, folder: str) -> Failure | None:
    missing = [path for path in template.outputs if not os.path.exists(os.path.join(folder, path))]
    if not missing:
        return None
    return Failure("output", f"ended without writing its output {', '.join(map(repr, missing))} in {folder}")
