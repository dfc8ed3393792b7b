"""`rhapsody run` for a workflow file."""

from pathlib import Path


def run_flow(file: Path, arguments: list[str], dry_run: bool) -> int:
    raise NotImplementedError
