"""`rhapsody doctor`."""

from pathlib import Path


def run_doctor(run_dir: Path | None, as_json: bool) -> int:
    raise NotImplementedError
