"""A real server and model. For `make soak`."""

import pytest

from support import MELT_STEP_250, need_llm, thermo_lines

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def seen(job):
    need_llm()
    return job("llm_beside_lammps.py", seconds=800)


def test_the_openai_client_gets_answers_while_lammps_runs(seen):
    whole, chunks = seen["answer"]
    assert "Paris" in whole and "Paris" in "".join(chunks) and len(chunks) > 3
    was_running, log = seen["lammps_meanwhile"]
    assert was_running and MELT_STEP_250 in thermo_lines(log) and "on 2 procs" in log


def test_the_servers_find_a_prefix_in_their_caches_from_its_second_use(seen):
    assert all(first < 0.5 and min(later) > 0.85 for first, *later in seen["reuse"]), seen["reuse"]


def test_a_killed_replica_loses_no_call_that_had_not_begun_to_stream(seen):
    outcomes = seen["kill_under_load"]
    assert set(outcomes) <= {"whole", "cut"} and outcomes.count("cut") <= 2 and len(outcomes) == 40
