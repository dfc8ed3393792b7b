"""When a run begins to stop, and how often it asks Slurm. `squeue` is a script here, and real on the test cluster."""

import asyncio
import os
import time
from math import inf
from pathlib import Path

import pytest

from rhapsody.controller.clock import Clock
from rhapsody.messages.control import Notice, TimeLeft


def clock_of_a_new_job(monkeypatch, limit):
    monkeypatch.setenv("SLURM_JOB_START_TIME", str(now := round(time.time())))
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(now + limit))
    return Clock(60, print, print), time.monotonic() + now + limit - time.time()


@pytest.fixture
def squeue(monkeypatch):
    """Makes job 7's `squeue` from a line of shell, and gives the file with a line for each call."""

    def make(answer):
        Path("squeue").write_text(f"#!/bin/sh\ndate +%s.%N >>'{Path.cwd()}/calls'\n{answer}\n")
        Path("squeue").chmod(0o755)
        monkeypatch.setenv("PATH", f"{Path.cwd()}:{os.environ['PATH']}")
        monkeypatch.setenv("SLURM_JOB_ID", "7")
        return Path("calls")

    return make


def told_within(seconds, poll_seconds):
    async def listen():
        Clock(poll_seconds, told.append, told.append)
        await asyncio.sleep(seconds)

    told = []
    asyncio.run(listen())
    return told


@pytest.mark.parametrize(
    ("limit", "wanted", "lead"),
    [(60, "", 9), (120, "", 18), (7200, "", 120), (7200, "10 min", 600), (120, "120", 60)],
)
def test_the_lead_is_a_share_of_a_short_limit(monkeypatch, limit, wanted, lead):
    monkeypatch.setenv("RHAPSODY_WALLTIME_LEAD", wanted)
    clock, end = clock_of_a_new_job(monkeypatch, limit)
    assert clock.due(end - lead - 0.5) is None
    assert lead / 2 < clock.due(end - lead + 0.5).seconds < lead - 3


def test_tasks_may_finish_after_a_warning_of_the_end_but_not_after_another_signal(monkeypatch):
    clock, end = clock_of_a_new_job(monkeypatch, 7200)
    assert clock.at_signal("SIGUSR1", end - 170).patience == pytest.approx(150, abs=0.5)
    assert clock.at_signal("SIGUSR1", end - 3600).patience == 3
    assert clock.at_signal("SIGTERM", end - 3600).seconds == clock.at_signal("SIGTERM", end + 20).seconds == 18


def test_an_squeue_that_fails_is_reported_and_asked_once_more_after_the_sites_interval(squeue):
    calls = squeue("echo Socket timed out >&2; exit 1")
    asking, notice, unlimited = told_within(1.5, poll_seconds=0.3)
    assert (asking, unlimited) == (TimeLeft(None), TimeLeft(inf))
    assert isinstance(notice, Notice) and "Socket timed out" in repr(notice)
    first, second = map(float, calls.read_text().split())
    assert second - first >= 0.3


def test_a_job_that_has_outlived_its_variables_asks_for_its_new_limit(squeue, monkeypatch):
    squeue("echo 70 1 2; echo 7 1000 NONE")
    monkeypatch.setenv("SLURM_JOB_END_TIME", "2000")
    assert told_within(0.5, poll_seconds=60)[-1] == TimeLeft(inf)


def test_a_script_with_two_sessions_asks_once(squeue, script):
    calls = squeue("echo 7 $(date +%s) $(date -d '1 hour' +%s)")
    text = """
        import rhapsody as rh
        for _ in range(2):
            with rh.Session(cores=1) as s:
                s.submit(rh.Task(shell=":", estimate=60)).result()
        """
    script(text, env={"SLURM_JOB_NODELIST": "n1", "SLURM_JOB_CPUS_PER_NODE": "1"})
    assert len(calls.read_text().split()) == 1
