"""Whose a run directory is, as seen from another machine."""

SCRIPT = """
import json, os, pathlib, sys
import rhapsody as rh
from rhapsody.journal import owner

if sys.argv[1] == "claim":
    owner.claim(pathlib.Path())
    left = json.loads(pathlib.Path("owner").read_text())
    pathlib.Path("owner").write_text(json.dumps(left | {"pid_space": "of a machine that we cannot see into"}))
    pathlib.Path("claimed").touch()
else:
    try:
        rh.Session(".", cores=1).shutdown()
        print("taken")
    except rh.SpecError as error:
        print(error)
"""


def test_a_directory_is_free_as_soon_as_its_owners_job_has_ended(cluster, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    folder = cluster(
        f"""
        id=$(sbatch --parsable --wrap '"$python" {script} claim; sleep 300')
        until [ -e claimed ]; do sleep 0.1; done
        "$python" {script} try >seen
        scancel $id
        while [ -n "$(squeue --noheader)" ]; do sleep 0.1; done
        "$python" {script} try >>seen
        """,
        options="--nodes 1 --cpus 2",
    )
    during, after = (folder / "seen").read_text().splitlines()
    assert "in use by a live run" in during and "in job 1" in during
    assert after == "taken"
