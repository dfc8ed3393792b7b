"""The examples, unchanged, under sbatch. For `make soak`."""

import pytest

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1000)]


@pytest.mark.parametrize(
    "submit",
    [
        "examples/active_learning/job.sbatch",
        "-N3 --exclusive --wrap 'python examples/active_learning/campaign_lammps.py'",
    ],
    ids=["mpi4py", "lammps"],
)
def test_a_campaign_passes_its_own_checks_in_a_job(cluster, submit):
    prepare = 'ln -s "$root/examples"; PATH=$(dirname "$python"):$PATH'
    folder = cluster(f"{prepare}; sbatch --wait -o out {submit}", seconds=900)
    assert (folder / "out").read_text().count(": ok") == 3
