"""The FILE that `rhapsody run` and `rhapsody sbatch` take."""

from pathlib import Path

from rhapsody.errors import SpecError


def is_workflow(file: Path) -> bool:
    """Else it is a script. JSON is YAML too, and would pass for Python that does nothing."""
    if not file.is_file():
        raise SpecError(f"{file} {'is not a file' if file.exists() else 'does not exist'}")
    return file.suffix.lower() in (".yaml", ".yml", ".json")
