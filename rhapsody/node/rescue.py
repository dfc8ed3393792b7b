"""What a keeper does that has lost the controller's node: Slurm would leave the job running empty.

It may be this node that is cut off. The run directory tells, since a live controller keeps touching its owner file.
"""

import os
import select
import time
from contextlib import suppress

from rhapsody.errors import RhapsodyError
from rhapsody.journal import RUN_LOG, owner
from rhapsody.messages.allocation import Place
from rhapsody.messages.control import Join
from rhapsody.node.contact import is_reachable
from rhapsody.slurm import requeue

_TURN_SECONDS = 10.0
"""Between the nodes, so that Slurm is asked by one, or by the next if that one cannot."""
_ABDICATION_SECONDS = 60.0
"""Beyond the node timeout, how long a controller may take to find that it is the one that is cut off."""


def stand_by(join: Join, place: Place, lifeline: int) -> None:
    """Returns when the controller is known to live, the run has ended, or the job has been dealt with."""

    def goes_on_for(seconds: float) -> bool:
        return not (is_reachable(join.ray_address) or select.select([lifeline], [], [], seconds)[0])

    def say(text: str) -> None:
        """Our own streams led to the node that is gone."""
        with suppress(OSError), open(f"{place.run_dir}/{RUN_LOG}", "a") as log:
            print(f"{place.node} has lost the controller's node {place.head}: {text}", file=log)

    turn = [node for node in join.cpus if node != place.head].index(place.node)
    stillness = max(place.node_timeout / 2, 3 * owner.TOUCH_SECONDS) + turn * _TURN_SECONDS
    job, began, seen = os.environ["SLURM_JOB_ID"], time.monotonic(), None
    touched = began
    while goes_on_for(0.5):
        now, latest = time.monotonic(), owner.last_touch(place.run_dir)
        if latest is None or touched - began > place.node_timeout + _ABDICATION_SECONDS:
            return
        if latest != seen:
            seen, touched = latest, now
        elif now - touched > stillness:
            try:
                requeue.start_over(job, place.head, int(os.environ.get("SLURM_RESTART_COUNT") or 0), say)
            except RhapsodyError as error:
                say(str(error))
            return
