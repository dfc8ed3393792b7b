"""`rhapsody doctor` in jobs on clusters that have been damaged in one way or another."""

import json

import pytest

pytestmark = pytest.mark.timeout(500)

# Each node has its own processes, /dev/shm and /var/tmp. One that cannot be reached cannot be asked.
# Slurm removes its own spmix folders a moment after a failed step.
LEFTOVERS = """srun --overlap --nodes=2 --ntasks=2 --nodelist=n01,n02 sh -c '
    ps -eo comm= | grep -E "python|ray|gcs"; ls -A /dev/shm; ls -A /var/tmp | grep -vE "^slurmd|^spmix"; true' >left"""


@pytest.fixture
def doctor(cluster, tmp_path, monkeypatch):
    """Runs a batch script in which `doctor` is the command. Gives the report, with its findings by check and status."""

    def run(script, nodes=2, gpus=0, start="batch -t30", seconds="3m"):
        (tmp_path / "job.sh").write_text(
            "#!/bin/bash\n"
            f"export RHAPSODY_DOCTOR_TIMEOUT={seconds}\n"
            'doctor() { "$python" -m rhapsody doctor --json "$@" >report; }\n'
            f"{script}\n{LEFTOVERS}\n"
        )
        (tmp_path / "job.sh").chmod(0o755)
        line = f"{start} -N{nodes} --exclusive --no-kill {f'--gpus-per-node={gpus}' * bool(gpus)} {tmp_path}/job.sh"
        # Slurm's own ports are apart from others', so that a firewall can let them through.
        monkeypatch.setenv("CLUSTER_CONF", "SrunPortRange=20000-21000")
        folder = cluster(line, f"--nodes {nodes} --cpus 2 --gpus {gpus}")
        assert (folder / "left").read_text() == "" and not list(folder.glob("*rhapsody*"))
        report = json.loads((folder / "report").read_text())
        seen = {(finding["check"], finding["status"]): finding for finding in reversed(report["checks"])}
        return report | seen | {"failed": {check for check, status in seen if status == "failed"}}

    return run


def test_a_firewalled_node_and_a_local_run_directory_are_named_and_the_rest_is_tried_across_nodes(doctor):
    block = "ip -n n03 rule add to 10.77.0.1 ipproto tcp sport 32768-60999 dport 32768-60999 prohibit"
    seen = doctor(f"{block}; doctor --run-dir /var/tmp/runs", nodes=3, gpus=2)
    assert seen["failed"] == {"nodes", "run directory"}, seen["checks"]
    assert seen["nodes", "failed"]["nodes"] == ["n03"] and "firewall" in seen["nodes", "failed"]["fix"]
    assert seen["run directory", "failed"]["summary"] == "n[02-03]: /var/tmp/runs is not shared with n01"
    assert seen["job"]["nodes"] == "n[01-03]" and seen["job", "ok"]["summary"].endswith("min left")
    assert [(node["name"], node["cores"], node["gpus"]) for node in seen["nodes"]] == [("n01", 2, 2), ("n02", 2, 2)]
    for check in ("tasks", "gpus", "ray", "mpi"):
        assert "n[01-02]" in seen[check, "ok"]["summary"]


@pytest.mark.soak
@pytest.mark.parametrize("start", ["batch", "salloc"])
def test_a_sound_job_passes(doctor, start):
    seen = doctor("doctor", start=start)
    assert seen["ok"] and [node["name"] for node in seen["nodes"]] == ["n01", "n02"]
    assert "4 ranks" in seen["mpi", "ok"]["summary"] and "started by srun on n[01-02]" in seen["mpi", "ok"]["summary"]


@pytest.mark.soak
def test_a_node_that_has_dropped_off_the_network_is_named_in_under_a_minute(doctor):
    seen = doctor("cluster-node cut n03; doctor", nodes=3, seconds="")
    assert seen["nodes", "failed"]["nodes"] == ["n03"] and "--exclude=n03" in seen["nodes", "failed"]["fix"]
    assert seen["seconds"] < 60


@pytest.mark.soak
def test_a_node_without_the_environment_is_named(doctor):
    hide = 'mount -t tmpfs none "$(dirname "$python")"'
    seen = doctor(f"srun --overlap -N1 -n1 -w n03 sh -c '{hide}'; doctor", nodes=3)
    assert seen["failed"] == {"nodes"} and seen["nodes", "failed"]["nodes"] == ["n03"]
    assert "Install the environment" in seen["nodes", "failed"]["fix"]
    assert "n[01-02]" in seen["mpi", "ok"]["summary"]


@pytest.mark.soak
def test_mpi_that_cannot_use_the_network_is_named(doctor):
    seen = doctor("FI_PROVIDER=none UCX_TLS=none doctor")
    assert seen["failed"] == {"mpi"} and "FI_PROVIDER" in seen["mpi", "failed"]["fix"]


@pytest.mark.soak
def test_a_mask_set_in_the_batch_script_and_copies_under_srun_are_named(doctor):
    seen = doctor('srun -n2 env CUDA_VISIBLE_DEVICES=0 "$python" -m rhapsody doctor --json >report', gpus=2)
    assert "srun has started 2 copies" in seen["job", "failed"]["summary"]
    assert seen["gpus", "failed"]["summary"] == "n01: the job has 2 GPUs there, but the run found 1"


@pytest.mark.soak
def test_a_wrong_plugin_in_the_profile_is_named_with_one_that_works(doctor, tmp_path):
    (tmp_path / "mine.toml").write_text('version = 1\ncores = 64\nmpi = { mpich = "none" }\n')
    seen = doctor(f"RHAPSODY_SITE={tmp_path}/mine.toml doctor")
    assert seen["site"] == "mine" and "a node of mine has 64 cores" in seen["session", "warning"]["summary"]
    assert seen["failed"] == {"mpi"} and "It works under srun --mpi=pmi" in seen["mpi", "failed"]["fix"]


@pytest.mark.soak
def test_a_node_that_dies_under_the_session_is_blamed_and_not_what_was_being_tried(doctor):
    cut = "(until grep -qsa seat .rhapsody-doctor-*/all/journal*; do sleep 0.1; done; cluster-node kill n03) &"
    seen = doctor(f"{cut} doctor", nodes=3)
    (check,) = seen["failed"]
    assert "lost node n03" in seen[check, "failed"]["summary"] and "--exclude=n03" in seen[check, "failed"]["fix"]
