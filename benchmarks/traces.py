"""Public traces, which are no part of the repository. `race.py --traces` names their folder."""

import os
import sys
from pathlib import Path

VARIABLE = "RACE_TRACES"


def trace(pattern: str) -> Path:
    folder = os.environ.get(VARIABLE)
    if not (found := sorted(Path(folder).glob(pattern)) if folder else []):
        sys.exit(
            f"This race needs {pattern} in the folder that --traces names. docs/performance.md says where it is from"
        )
    return found[0]
