"""Jobs that `rhapsody sbatch` submits."""

import json
import re
import shlex

import pytest

from rhapsody.slurm.profile import site_names
from support import ROOT

SBATCH = '"$python" -m rhapsody sbatch'
UNTIL_ALL_END = 'while [ -n "$(squeue --noheader)" ]; do sleep 0.3; done; scontrol --oneliner show job >jobs'
COMMENT = """it's "a" \\ $(touch made) # hetjob"""
PROFILE = """version = 1
options = ["--exclusive"]
cores = 64
mpi = { openmpi = "pmi2" }
step_options = ["--job-name=of-the-profile"]
local_disk = "$TMPDIR/nvme"
max_steps = 3
poll_seconds = 1
"""


def jobs_in(folder):
    """The name, state and exit code of each job."""
    return re.findall(r"JobName=(\S+) .* JobState=(\w+) .* ExitCode=(\d+):", (folder / "jobs").read_text())


@pytest.fixture(scope="module")
def chains(cluster):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLUSTER_CONF", "KillWait=30")  # Slurm's default, so that a cancelled job could submit another
        line = f'COMMENT={shlex.quote(COMMENT)} bash "$jobs/chains.sh" && {UNTIL_ALL_END}'
        return cluster(line, "--nodes 2 --cpus 2 --gpus 8")


@pytest.mark.parametrize(
    ("story", "codes", "tasks", "last_words"),
    [
        ("finishes", ["75", "75", "0"], "0 1 2", "job 3 of at most 5 has finished the run"),
        ("capped", ["75", "75"], "0 1", "job 2 of at most 2 is out of time, and was the last"),
        ("stuck", ["75", "75"], "0", "job 2 of at most 5 made no progress"),
        ("fails", ["1"], "0", "job 1 of at most 5 has failed with exit code 1"),
        ("cancelled", ["75"], "0", "job 1 of at most 5 was cancelled"),
    ],
)
def test_a_chain_goes_on_until_it_has_a_reason_to_stop(chains, story, codes, tasks, last_words):
    logs = sorted(chains.glob(f"{story}-*.out"), key=lambda log: int(log.stem.partition("-")[2]))
    assert last_words in logs[-1].read_text()
    assert [code for name, _, code in jobs_in(chains) if name == story] == codes
    assert (chains / f"{story}.tasks").read_text().split() == tasks.split()


def test_an_option_reaches_every_job_as_it_was_typed(chains):
    assert (chains / "jobs").read_text().count(f" Comment={COMMENT} ") == len(jobs_in(chains))
    assert not (chains / "made").exists()


def test_slurm_takes_the_script_of_every_site(chains):
    assert (chains / "accepted").read_text().split() == site_names()


def test_slurms_refusal_is_passed_on(chains):
    assert re.search("(?s)Invalid partition.*has queued no job.*exit 2", (chains / "refused").read_text())


@pytest.fixture(scope="module")
def site(cluster):
    folder = cluster(
        f"echo {shlex.quote(PROFILE)} >ours.toml; "
        f'{SBATCH} "$jobs/at_a_site.py" --site ours.toml --nodes 2 --time 5 --submit || exit; '
        # Slurm is asked nothing here, since the job counts the questions.
        "until grep -qs 'run directory\\|Error' slurm-1.out; do sleep 0.2; done",
        "--nodes 2 --cpus 2",
    )
    return json.loads((folder / "seen.json").read_text()) | {"log": (folder / "slurm-1.out").read_text()}


def test_a_run_never_polls_slurms_controller(site):
    questions = site["questions"]
    assert questions["during"] == 0 < questions["ours"]


def test_no_more_steps_run_at_once_than_the_site_allows(site):
    assert max(site["steps_of_commands"]) == 3


def test_an_idle_gang_gives_up_its_step_only_to_a_gang_of_another_kind(site):
    pids, steps = zip(*site["steps_of_gangs"], strict=True)
    assert [len(live) for live in steps] == [2, 3, 3, 3]
    assert pids[1] != pids[2] == pids[3]


def test_a_session_obeys_the_rest_of_its_profile(site):
    assert sorted(site["steps_of_gangs"][0][1]) == ["of-the-profile", "rhapsody-node"]
    assert site["plugin"] == "pmi2"
    assert site["staged"].startswith("/var/tmp/nvme/")
    assert "but a node of ours has 64 cores. Check the #SBATCH lines" in site["log"]


@pytest.mark.soak
def test_a_job_that_slurm_ends_at_its_limit_is_followed_by_another(cluster, monkeypatch):
    monkeypatch.setenv("CLUSTER_CONF", "KillWait=30")
    folder = cluster(f'{SBATCH} "$jobs/chained.py" --time 10 --submit --max-jobs 2 -- cut && {UNTIL_ALL_END}')
    assert [state for _, state, _ in jobs_in(folder)] == ["TIMEOUT", "TIMEOUT"]
    assert (folder / "cut.tasks").read_text().split() == ["0", "1"]


@pytest.mark.soak
@pytest.mark.timeout(700)
def test_lammps_reaches_its_last_step_through_a_chain_of_one_minute_jobs(cluster):
    submit = f"{SBATCH} flow.yaml --site generic --nodes 2 --time 1 --submit --max-jobs 5"
    folder = cluster(f'cp "$jobs"/long_melt/* . && {submit} && {UNTIL_ALL_END}', "--nodes 2 --cpus 2", seconds=650)
    *interrupted, last = [(state, code) for _, state, code in jobs_in(folder)]
    assert len(interrupted) >= 2 and set(interrupted) == {("FAILED", "75")} and last == ("COMPLETED", "0")
    steps, energies = zip(*map(str.split, (folder / "energies").read_text().splitlines()), strict=True)
    assert list(map(int, steps)) == list(range(100, 12001, 100))
    assert list(map(float, energies)) == pytest.approx([-2.28] * 120, abs=0.03)  # as in LAMMPS's own melt example
    assert sorted((folder / "ran").read_text().splitlines()) == ["before 1", "before 2", "before 3", "last"]
    assert not any("Traceback" in log.read_text() for log in folder.glob("slurm-*.out"))


@pytest.mark.soak
def test_the_guide_works_as_it_is_written(cluster):
    page = (ROOT / "docs/guide.md").read_text()
    _install, *before, watching = re.findall(r"(?s)```sh\n(.*?)```", page)
    script, printed = re.search(r"(?s)```python\n(.*?)```\n\n```text\n(.*?)```", page).groups()
    prepare = f'set -e; PATH=$(dirname "$python"):$PATH; echo {shlex.quote(script)} >campaign.py'
    folder = cluster("\n".join([prepare, *before, UNTIL_ALL_END, f"exec >watched\n{watching}"]))
    assert [state for _, state, _ in jobs_in(folder)] == ["COMPLETED", "COMPLETED"]
    assert printed in (folder / "slurm-2.out").read_text()
    assert "3 done" in (folder / "watched").read_text()
