"""Where a task's process looks for modules."""

import os
import sys
from collections.abc import Sequence

INHERITED = "RHAPSODY_IMPORT_PATH"
"""Set where a task has surroundings of its own. It lists what the process would search without them."""


def adopt(scripts: Sequence[str]) -> None:
    """The script's own folders come first, but its installed packages yield to those that setup provides."""
    inherited = os.environ.get(INHERITED, "").split(os.pathsep)
    sys.path[:] = dict.fromkeys([*(folder for folder in scripts if folder not in inherited), *sys.path, *scripts])
