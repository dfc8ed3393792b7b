"""A batch job whose script has died with its node."""

import re
import subprocess
from collections.abc import Callable

from rhapsody.slurm.hostlist import expand_hosts
from rhapsody.slurm.job import ask

_PING_SECONDS = 10


def start_over(job: str, head: str, restarts: int, say: Callable[[str], None]) -> bool:
    """Requeues the job, or cancels one that forbids that. Either ends this process. False if it is too early."""
    shown = ask(job, ["scontrol", "--oneliner", "show", "job", job])
    ours = next((line for line in shown.splitlines() if line.startswith(f"JobId={job} ")), "")
    fields = dict(re.findall(r" (JobState|Requeue|Restarts|BatchFlag|BatchHost|NodeList)=(\S+)", ours))
    if (fields.get("JobState"), fields.get("Restarts")) != ("RUNNING", str(restarts)):
        return True
    if fields.get("BatchFlag") == "0" or fields.get("BatchHost") != head:
        say(f"job {job} is left as it is, since its own script or shell is not on that node")
        return True
    # An array's last task has the whole array's id.
    member = re.search(r" ArrayJobId=(\d+) ArrayTaskId=(\d+)", ours)
    name = f"{member[1]}_{member[2]}" if member else job
    if fields.get("Requeue") != "1":
        say(f"it cancels job {name}, which may not be requeued. Submit it again to resume")
        ask(job, ["scancel", name])
    elif head in expand_hosts(fields["NodeList"]):
        # Slurm 22.05 would hold an exclusive job for ever, with BadConstraints. No version starts it any sooner.
        return False
    else:
        say(f"it requeues job {name}")
        ask(job, ["scontrol", "requeue", name])
    return True


def controller_answers() -> bool:
    """True where that cannot be told."""
    try:
        shown = subprocess.run(["scontrol", "ping"], capture_output=True, timeout=_PING_SECONDS).stdout
    except subprocess.TimeoutExpired:
        return False
    except OSError:
        return True
    return b"UP" in shown or b"DOWN" not in shown
