"""The elastic example, unchanged, on three nodes that each have a stand-in for RAPL."""

import json
import re

import pytest

from support import cli

JOB = """
export RHAPSODY_SYSFS=/var/tmp/sys RANK_WATTS=20
srun --overlap -N3 --ntasks-per-node=1 "$python" "$root/tests/bin/rapl" $RHAPSODY_SYSFS 100 &
srun --overlap -N3 --ntasks-per-node=1 bash -c 'until [ -s $RHAPSODY_SYSFS/truth ]; do sleep 0.1; done'
RHAPSODY_RUN_DIR=run "$python" "$root/examples/elastic/give_way.py" >out &&
    RHAPSODY_SYSFS=/var/tmp/none "$python" "$jobs/paused_everywhere.py"
"""


pytestmark = pytest.mark.timeout(600)


@pytest.fixture(scope="module")
def folder(cluster, tmp_path_factory):
    (script := tmp_path_factory.mktemp("script") / "job.sh").write_text("#!/bin/bash" + JOB)
    return cluster(f"batch -N3 --exclusive {script}", seconds=550)


def test_every_rank_is_paused_on_every_node(folder):
    gaps = [json.loads(path.read_text()) for path in folder.glob("gap.*")]
    assert sorted(node for node, seconds in gaps if seconds > 3) == ["n01", "n01", "n02", "n02", "n03", "n03"]


def test_a_solver_shrinks_grows_is_paused_and_ends_right(folder):
    printed = (folder / "out").read_text()
    sizes = [(int(size), int(step)) for size, step in re.findall(r"(\d+) from (\d+)", printed)]
    assert sizes[0] == (5, 0) and min(sizes)[0] < 5 and sizes[-1][0] == 5
    assert [step for _, step in sizes] == sorted(step for _, step in sizes) and sizes[-1][1] > 0
    assert "has been paused" in printed and "\npaused; after" in printed
    status = json.loads(cli("status", folder / "run", "--json").stdout)
    assert status["power"]["sensors"] == ["RAPL"] and status["joules_by_name"]["solve"] > 0
