"""Tasks and services across nodes, from one job whose variables would mislead an inner srun."""

import pytest

from support import MELT_STEP_250, thermo_lines

pytestmark = pytest.mark.timeout(500)

NODES = ["n01", "n02", "n03"]
MISLEADING = (
    "SLURM_CPU_BIND=mask_cpu:0xF000 SLURM_MEM_PER_GPU=1 SLURM_MEM_PER_CPU=1 SLURM_TRES_PER_TASK=cpu:7 "
    "SLURM_CPUS_PER_TASK=9 SLURM_NTASKS=1 SLURM_EXPORT_ENV=NONE SLURM_DISTRIBUTION=cyclic SLURM_MPI_TYPE=none"
)


@pytest.fixture(scope="module")
def seen(job):
    return job("features.py", "-N3 --exclusive --gpus=6", MISLEADING, options="--nodes 3 --cpus 2 --gpus 2")


def test_the_allocation_is_discovered(seen):
    assert seen["nodes"] == [[node, 2, 2] for node in NODES]


def test_functions_run_on_every_core(seen):
    assert seen["functions_everywhere"] == [[node, node, [cpu], ""] for node in NODES for cpu in (0, 1)]


def test_tasks_on_every_node_have_children_on_every_node(seen):
    assert seen["children_everywhere"] == [[NODES, 1_000_000, 1]] * 6


def test_output_and_large_values_come_from_every_node(seen):
    assert seen["remote_output"] == [f"from {node}\n" for node in NODES for _ in range(2)]
    assert seen["large_values"] == [3_999_999] + [1_000_000] * 6


def test_each_rank_gets_exactly_its_core_and_gpu_and_the_gang_stays_warm(seen):
    first, second = seen["mpi_function"]
    assert sorted(rank[:5] for rank in first) == [[node, node, [cpu], str(cpu), 6] for node in NODES for cpu in (0, 1)]
    assert sorted(first) == sorted(second)
    assert sorted(seen["one_rank_per_node"]) == [[node, node, [0, 1], ""] for node in NODES]


def test_mpich_and_open_mpi_programs_share_a_run(seen):
    assert seen["mpi_command"] == "5\n"
    for log, procs in zip(seen["lammps"], (2, 2, 1), strict=True):
        assert thermo_lines(log).count(MELT_STEP_250) == 1 and f"on {procs} procs" in log


def test_one_rank_ends_its_gang_with_its_own_cause(seen):
    assert "exited with code 7 (rank 5 on" in seen["failed_rank"]
    assert seen["raising_rank"].startswith("ZeroDivisionError")
    assert seen["terminated_ranks"] == [[]] * 6


def test_a_task_wider_than_a_node_is_refused(seen):
    assert seen["too_wide"].startswith("SpecError") and "the largest node has 2 cores" in seen["too_wide"]


def test_a_service_answers_every_node_from_every_replica(seen):
    first, second = seen["service_everywhere"]["hosts"]  # whichever nodes were emptiest just then
    assert first != second
    assert seen["service_everywhere"] == {
        "hosts": [first, second],
        "tasks": ["x"] * 6,
        "ranks": list(range(6)),
        "steered": [2] * 6,
        "used": [first, second],
        "large": 6e6,
        "after_a_death": True,
        "restarted": True,
    }


def test_each_node_has_its_own_setup_and_its_own_copy(seen):
    found = seen["environments"]
    assert found["evaluations"] == NODES
    assert found["alone"] == [[node, node, "mint", "staged", ["var", "tmp"]] for node in NODES]
    assert found["ranks"] == sorted(found["alone"] * 2)
    assert found["shell"] == sorted(["hello 2 n01 1 staged", "hello 2 n02 staged", "hello 2 n03 staged"] * 2)


def test_a_setup_that_fails_on_one_node_ends_the_gang_and_names_the_node(seen):
    assert "setup on n03 failed with code 1" in seen["setup_that_fails_on_one_node"]
    assert "no licence" in seen["setup_that_fails_on_one_node"]
