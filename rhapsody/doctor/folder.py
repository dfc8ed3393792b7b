"""The run directory. It is tried in a folder of the doctor's own, so a run that is there stays untouched."""

import errno
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import psutil

from rhapsody.doctor.findings import Finding, brief, per_cause
from rhapsody.doctor.patience import Late, within
from rhapsody.doctor.probe import MARKER, NOT_SHARED, signature
from rhapsody.doctor.survey import Survey
from rhapsody.specs.units import count, format_size

CHECK = "run directory"
_AMPLE_BYTES, _AMPLE_FILES = 1 << 30, 10_000
_ELSEWHERE = "Name another with --run-dir, here and for `rhapsody run`"
_FIXES = {
    errno.ENOSPC: f"Make room on that file system. {_ELSEWHERE}",
    errno.EDQUOT: "You are over your quota of bytes or of files. Remove some, or use your site's scratch file system",
    errno.EFBIG: "Put `ulimit -f unlimited` in the batch script",
    errno.EROFS: "Use your site's scratch file system. Some sites mount homes read-only on compute nodes",
    errno.EACCES: f"Change the folder's permissions. {_ELSEWHERE}",
}


@dataclass
class TriedFolder:
    """A folder on the run directory's file system, in which all that a run does has worked."""

    path: Path
    file_system: str
    free_bytes: int
    free_files: int | None


def prepare(run_dir: Path, note: Callable[[Path], object], seconds: float) -> TriedFolder | Finding:
    try:
        return within(seconds, lambda: _prepare(run_dir, note))
    except Late as error:
        return Finding(
            CHECK, "failed", f"{run_dir}: {error}", f"Its file system hangs, so tell your site. {_ELSEWHERE}"
        )
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, _ELSEWHERE)
        return Finding(CHECK, "failed", f"cannot write to {run_dir}: {error.strerror}", fix)


def _prepare(run_dir: Path, note: Callable[[Path], object]) -> TriedFolder:
    base = next(folder for folder in (run_dir, *run_dir.parents) if folder.exists() or folder.is_symlink()).resolve()
    path = base / f".rhapsody-doctor-{os.urandom(5).hex()}"
    note(path)
    path.mkdir(0o700)
    # What a run does to its files. It takes no lock, so neither does this.
    with (path / "draft").open("xb") as draft:
        draft.write(os.urandom(1 << 20))
        draft.flush()
        os.fsync(draft.fileno())
    (path / "draft").rename(path / MARKER)
    (path / "link").symlink_to(MARKER)
    space = os.statvfs(path)
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    kind = max(reversed(mounts), key=lambda mount: len(mount.mountpoint)).fstype if mounts else "unknown"
    return TriedFolder(path, kind, space.f_bavail * space.f_frsize, space.f_favail if space.f_files else None)


def troubles(tried: TriedFolder, found: Survey, seconds: float) -> dict[str, str]:
    """Of the nodes that answered, those with which files do not pass both ways."""
    told = {node: answer.folder for node, answer in found.answers.items() if answer.folder}
    signers = [node for node in found.answers if node not in told]
    try:
        unseen = within(seconds, lambda: _unsigned(tried.path, signers))
    except (Late, OSError) as error:
        return told | dict.fromkeys(signers, str(error))
    return told | dict.fromkeys(unseen, NOT_SHARED)


def _unsigned(folder: Path, nodes: list[str]) -> list[str]:
    """One listing serves for all nodes. NFS may answer it from its cache, so what it lacks is looked up."""
    listed = set(folder.iterdir())
    return [node for node in nodes if (file := signature(folder, node)) not in listed and not file.exists()]


def check_folder(
    run_dir: Path, tried: TriedFolder, found: Survey, troubled: dict[str, str], here: str
) -> Iterator[Finding]:
    fix = "Name a folder on a shared file system with --run-dir, here and for `rhapsody run`"
    causes = {
        node: f"{run_dir} is not shared with {here}" if cause == NOT_SHARED else f"cannot write to {run_dir}: {cause}"
        for node, cause in troubled.items()
    }
    findings = list(per_cause(CHECK, "failed", causes, fix))
    free = f"{format_size(tried.free_bytes)} free"
    if tried.free_bytes < _AMPLE_BYTES:
        findings.append(Finding(CHECK, "warning", f"{run_dir} has only {free}", _FIXES[errno.ENOSPC]))
    if tried.free_files is not None and tried.free_files < _AMPLE_FILES:
        summary = f"{run_dir} has room for only {count(tried.free_files, 'more file')}"
        findings.append(Finding(CHECK, "warning", summary, _FIXES[errno.ENOSPC]))
    shared = f", shared by {brief(found.answers)}" if len(found.answers) > 1 else ""
    yield from findings or [Finding(CHECK, "ok", f"{run_dir} is writable{shared}, on {tried.file_system}, {free}")]
