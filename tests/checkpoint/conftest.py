import json
from pathlib import Path

import pytest


@pytest.fixture
def steps():
    """The committed steps' folders in a run directory, from the oldest on."""

    def find(run_dir):
        manifests = Path(run_dir).glob("checkpoints/*/step-*/manifest.json")
        current = [path for path in manifests if ".old" not in path.parent.parent.name]
        return [path.parent for path in sorted(current, key=lambda path: json.loads(path.read_text())["serial"])]

    return find
