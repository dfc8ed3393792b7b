"""What a restartable program has left in its folder."""

import glob
import os
from contextlib import suppress
from stat import S_ISDIR

from rhapsody.messages.tasks import RestartPlan


def newest_match(plan: RestartPlan, folder: str, since: float) -> str | None:
    """An empty file comes last, as a save that was cut off. Of files with one time, `a.1000` is newer than `a.900`."""
    found = []
    for name in glob.iglob(plan.when, root_dir=folder, recursive=True):
        with suppress(OSError):
            stat = os.stat(os.path.join(folder, name))
            if stat.st_mtime >= since and name != plan.stop_file:
                found.append((stat.st_size > 0 or S_ISDIR(stat.st_mode), stat.st_mtime_ns, len(name), name))
    return max(found)[-1] if found else None


def progress_size(plan: RestartPlan, folder: str) -> int:
    with suppress(OSError):
        return os.stat(os.path.join(folder, plan.progress)).st_size if plan.progress else 0
    return 0
