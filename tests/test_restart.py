"""`Restart`, with a timeout in place of the job's end."""

import os
from pathlib import Path

import pytest

import rhapsody as rh
from rhapsody.node.restart_files import newest_match
from support import ROOT

SAVER = ROOT / "tests/bin/saver"


def restart(**how):
    return rh.Restart(when="*.saved", args="--from {file}", **how)


def test_a_program_behind_a_shell_saves_at_its_timeout_and_its_retry_goes_on(s):
    common = {"timeout": 1, "retries": 1, "sandbox": True, "stdout": "out"}
    script = f'trap "echo cleaning up" EXIT; {SAVER} a "$@"; true'
    told = s.submit(
        rh.Task(command=["./job.sh"], files={"job.sh": f"#!/bin/bash\n{script}"}, **common).options(
            restart=restart(signal="SIGUSR2")
        )
    )
    filed = s.submit(rh.Task(command=[SAVER, "a"], restart=restart(stop_file="a.stop"), **common))
    assert told.result().stdout == "starting a\nsaving\ncleaning up\nstarting a --from a0.saved\ncleaning up\n"
    assert filed.result().stdout == "starting a\nsaving\nstarting a --from a0.saved\n"
    assert not Path(filed.result().workdir, "a.stop").exists()


def test_a_program_that_ignores_the_order_is_ended_after_its_grace(s):
    deaf = rh.Task(shell="sleep 600", timeout=0.1, restart=restart(stop_file="stop", grace=0.2))
    assert s.submit(deaf).exception().reason == "timeout"


def test_a_program_that_somebody_else_has_stopped_is_not_done(s):
    error = s.submit(rh.Task(shell="touch stop", restart=restart(stop_file="stop"))).exception()
    assert "something else created its stop file 'stop'" in str(error)


def test_a_command_gets_sigusr1_as_from_a_shell(s):
    s.submit(rh.Task(shell=":", restart=restart(signal="TERM"))).result()
    for ranks in (None, 1):
        trapping = rh.Task(shell="trap 'echo got it' USR1; kill -USR1 $$", ranks=ranks)
        assert s.submit(trapping).result().stdout == "got it\n"


@pytest.mark.parametrize(
    ("files", "since", "newest"),
    [
        ({"b.saved": (10, "x"), "a.saved": (20, "x"), "c.log": (30, "x")}, 0, "a.saved"),
        ({"900.saved": (10, "x"), "1000.saved": (10, "x")}, 0, "1000.saved"),
        ({"whole.saved": (10, "x"), "cut off.saved": (20, "")}, 0, "whole.saved"),
        ({"marker.saved": (10, "")}, 0, "marker.saved"),
        ({"of other work.saved": (10, "x")}, 15, None),
    ],
)
def test_which_file_a_program_goes_on_from(files, since, newest):
    folder = Path("a [folder]")
    folder.mkdir()
    for name, (seconds, text) in files.items():
        (folder / name).write_text(text)
        os.utime(folder / name, (seconds, seconds))
    assert newest_match(restart()._plan(), str(folder), since) == newest


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: rh.Task(function=print, restart=restart()), r"A function looks at rh.context\(\).stopping"),
        (lambda: restart(signal="USR3"), "'USR3' is not a signal"),
        (lambda: rh.Restart(args="--from {file}"), "when"),
    ],
)
def test_a_restart_that_cannot_work_is_refused(make, cause):
    with pytest.raises(rh.SpecError, match=cause):
        make()
