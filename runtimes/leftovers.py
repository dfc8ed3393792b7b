"""What a task leaves in the background would share its cores with the next. Its worker has adopted all of it."""

import os
import signal
import time
from contextlib import suppress


def end_leftovers(spare_idle: bool) -> None:
    """A function's idle processes are spared, since libraries keep pools and helpers from call to call."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return
    from rhapsody.node import family

    unwanted = family.computing if spare_idle else family.alive
    for _ in range(1 if spare_idle else 10):
        leftovers = family.descendants(os.getpid())
        # A moment's patience, for a `tee` that is still writing or a pool that is closing.
        deadline = time.monotonic() + 0.2
        while (leftovers := unwanted(leftovers)) and time.monotonic() < deadline:
            time.sleep(0.005)
        if not leftovers:
            break
        family.end(leftovers, signal.SIGKILL)
        family.wait(leftovers, 1)
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
