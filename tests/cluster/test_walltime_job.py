"""Jobs that reach their time limit, or that Slurm signals."""

import json
from pathlib import Path

import pytest

from rhapsody.journal.history import read_history

pytestmark = pytest.mark.timeout(500)

SUBMIT = """submit() {
    mkdir "$1" && cd "$1" && shift && id=$(sbatch --parsable -N2 --exclusive -o out "$@") || exit
    until [ -e busy ] || ! is_live; do sleep 0.3; done
}
is_live() { [ -n "$(squeue -h -j "$id" -t PD,CF,R,CG)" ]; }
finish() { while is_live; do sleep 0.3; done; SLURM_TIME_FORMAT=%s scontrol show job "$id" >job; }
run='exec "$python" "$jobs/out_of_time.py"'
"""
ALL_SAVED = ["filed0", "filed1", "heed0", "heed1", "told0", "told1"]


def ended_with_75(folder):
    job = dict(word.partition("=")[::2] for word in (folder / "job").read_text().split())
    said = (folder / "out").read_text()
    assert job["ExitCode"] == "75:0" and "Traceback" not in said and "5 unfinished" in said, said
    assert read_history(folder / "run").ended.out_of_time
    return job


def saved(folder):
    return sorted(path.stem for path in folder.glob("*.saved"))


@pytest.fixture(scope="module")
def folder(cluster, tmp_path_factory):
    """While the first job waits for its minute to pass, the other two nodes run a second."""
    tools = tmp_path_factory.mktemp("tools")
    Path(tools, "squeue").write_text('#!/bin/sh\necho "$@" >>asked\nexec /usr/bin/squeue "$@"\n')
    Path(tools, "squeue").chmod(0o755)
    Path(tools, "site.toml").write_text("version = 1\nmax_steps = 3\n")
    return cluster(
        f"""{SUBMIT}
        submit minute -t 1 --wrap "PATH={tools}:$PATH; $run"
        (mkdir ../steps && cd ../steps &&
            RHAPSODY_SITE={tools}/site.toml batch -N2 --exclusive --wrap '"$python" "$jobs/few_steps.py"')
        finish""",
        "--nodes 4 --cpus 4",
    )


def test_a_one_minute_job_saves_on_both_nodes_and_leaves_before_slurm_ends_it(folder):
    folder = folder / "minute"
    job = ended_with_75(folder)
    assert job["JobState"] == "FAILED" and "since the job's walltime ends in" in (folder / "out").read_text()
    assert saved(folder) == ALL_SAVED and read_history(folder / "run").ended.advanced
    nodes, times = zip(*((folder / f"heed{rank}.saved").read_text().split() for rank in (0, 1)), strict=True)
    assert len(set(nodes)) == 2 and all(float(time) - int(job["StartTime"]) >= 51 for time in times)


def test_slurm_is_asked_at_most_once_and_what_cannot_fit_is_held_back(folder):
    asked = folder / "minute/asked"
    assert not asked.exists() or len(asked.read_text().splitlines()) == 1
    assert "is held back" in (folder / "minute/why").read_text() and not (folder / "minute/wasted").exists()
    assert "1 task held back" in (folder / "minute/out").read_text()


def test_no_more_steps_run_at_once_than_the_site_allows(folder):
    seen = json.loads((folder / "steps/seen.json").read_text())
    assert seen["most_at_once"] == 3 and "waits for a Slurm step: the site's max_steps leaves 2" in seen["why"]


@pytest.mark.soak
@pytest.mark.parametrize(
    ("options", "all_save"),
    [
        ("--signal=USR1", True),
        ("--signal=USR1 --full", True),
        ("--signal=TERM --batch", True),
        ("--signal=TERM", False),
        ("--signal=TERM --full", False),
    ],
)
def test_a_signal_from_slurm_ends_the_job_with_75(cluster, options, all_save):
    line = f'{SUBMIT} submit job -t 20 --wrap "$run serving"; scancel {options} $id; finish'
    folder = cluster(line, "--nodes 2 --cpus 4") / "job"
    ended_with_75(folder)
    assert not all_save or saved(folder) == ALL_SAVED
