"""Finishes one more task in each job, and then ends the job as its story says."""

import os
import subprocess
import sys
from concurrent.futures import Future

import rhapsody as rh

STORY, JOB = sys.argv[1], os.environ["SLURM_JOB_ID"]
ENDINGS = {"cancelled": f"scancel {JOB}", "cut": f"scontrol update JobId={JOB} TimeLimit=1"}


def work(story, number):
    with open(f"{story}.tasks", "a") as tasks:
        print(number, file=tasks)
    return os.environ["SLURM_JOB_ID"]


def end_the_job():
    if STORY == "fails":
        raise ValueError("diverged")
    subprocess.run(ENDINGS.get(STORY, f"scancel --batch --signal=USR1 {JOB}").split(), check=True)
    s.submit(print, Future()).result()


with rh.Session("named-by-the-script" if STORY == "capped" else None, cores=1) as s:
    for number in range(3):
        is_new = s.submit(work, STORY, number).result() == JOB
        if (is_new and number < 2) or STORY == "stuck":
            end_the_job()
