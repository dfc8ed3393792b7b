"""Runs under the profile in test_chain.py."""

import os
import re
import subprocess
import time

import rhapsody as rh
from support import save_results


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def questions_so_far():
    """As Slurm's controller counts them, so that no way of asking is missed. Each srun looks up its job."""
    counted = re.findall(r"REQUEST_(\w*INFO\w*|JOB_END_TIME|PING|JOB_READY) .* count:(\d+)", output("sdiag"))
    return sum(int(count) for kind, count in counted if "ALLOC" not in kind and kind != "STATS_INFO")


def live_steps():
    return [name for name in output("squeue", "--steps", "--noheader", "--format=%j").split() if name != "batch"]


def questions():
    at_start = questions_so_far()
    for _ in range(3):
        work = [s.submit(rh.Task(command=["sleep", "1"], ranks=ranks)) for ranks in (2, None, None)]
        time.sleep(1)
        for future in work:
            future.result()
    during = questions_so_far() - at_start
    output("squeue")
    return {"at_start": at_start, "during": during, "ours": questions_so_far() - at_start - during}


def steps_of_commands():
    counting = rh.Task(shell="sleep 1; squeue --steps --noheader --format=%j | grep -cvx batch", ranks=1)
    return [int(future.result().stdout) for future in [s.submit(counting) for _ in range(4)]]


def steps_of_gangs():
    def look(kind):
        return s.submit(rh.Task(function=lambda: (os.getpid(), live_steps()), ranks=1, env={"KIND": kind})).result()[0]

    return [look(kind) for kind in "abcc"]


def plugin():
    told = rh.Task(shell="echo ${PMI_FD:+pmi2} ${PMIX_RANK:+pmix}", ranks=1, mpi="openmpi")
    return s.submit(told).result().stdout.strip()


def staged():
    return s.submit(rh.Task(shell="echo $RHAPSODY_SCRATCH", stage=["ours.toml"])).result().stdout


with rh.Session() as s:
    save_results(questions, steps_of_commands, steps_of_gangs, plugin, staged)
