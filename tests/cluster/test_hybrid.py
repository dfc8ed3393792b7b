"""The main job, in three nodes."""

import ipaddress
import re

import pytest

from support import MELT_STEP_250, ROOT, double_bookings, status, thermo_lines

pytestmark = pytest.mark.timeout(500)


@pytest.fixture(scope="module")
def seen(job):
    return job("hybrid.py")


def test_lammps_spans_two_nodes_and_matches_its_own_log(seen):
    assert MELT_STEP_250 in thermo_lines(seen["log"]) and "on 4 procs" in seen["log"]
    assert len({node for node, *_ in seen["lammps"]}) == 2


def test_the_service_is_on_the_third_node_and_tasks_get_its_answers(seen):
    assert {node for node, *_ in seen["lammps"] + seen["service"]} == {"n01", "n02", "n03"}
    assert seen["values"] == [number * number for number in range(5000)]
    assert status(seen["folder"] / "run")["tasks"]["done"] == 5001


def test_all_three_ran_at_the_same_time(seen):
    start, end = max(span[2] for span in seen["lammps"]), min(span[3] for span in seen["lammps"])
    callers = seen["functions"][::10]
    assert any(start < span[2] and span[3] < end for span in callers)


def test_no_core_had_two_holders(seen):
    spans = seen["lammps"] + seen["service"] + seen["functions"]
    assert len(spans) == 5005 and {len(cpus) for _, cpus, _, _ in spans} == {1}
    assert double_bookings(spans) == []


def test_ray_across_nodes_sends_nothing_outside_and_takes_no_fixed_port(cluster):
    script = "import rhapsody as rh; s = rh.Session(); print(len(s.allocation.nodes), flush=True); s.shutdown()"
    traced = f'"{ROOT}/tests/bin/traced" "$python" -c "{script}; import os; os.mkdir(\\"ended\\")" >nodes'
    folder = cluster(f"batch -N2 --exclusive --wrap '{traced}'")
    assert (folder / "nodes").read_text() == "2\n"
    calls = re.findall(r'(\w+)\(\d+, .*sin6?_port=htons\((\d+)\).*?"([\da-f.:]+)"', (folder / "trace").read_text())
    targets = {ipaddress.ip_address(address.removeprefix("::ffff:")) for call, _, address in calls if call != "bind"}
    assert targets and all(target.is_loopback or target in ipaddress.ip_network("10.77.0.0/24") for target in targets)
    assert {port for call, port, _ in calls if call == "bind"} == {"0"}
