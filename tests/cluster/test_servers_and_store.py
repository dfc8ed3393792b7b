"""Servers and the store across nodes."""

import pytest

pytestmark = pytest.mark.timeout(500)

NODES = ["n01", "n02", "n03"]


@pytest.fixture(scope="module")
def seen(job):
    return job("servers_and_store.py", "-N3 --exclusive --no-kill", before="RHAPSODY_NODE_TIMEOUT=8")


def test_each_node_has_its_own_url_for_all_replicas(seen):
    assert seen["urls"] == {node: [f"10.77.0.{node[-1]}", NODES, 4] for node in NODES}


def test_another_node_gets_no_answer_without_the_token(seen):
    assert seen["strangers"] == [True, 401, 401, 401]
    assert seen["open_to_all"].startswith("ServiceUnavailable") and "listens on 0.0.0.0" in seen["open_to_all"]


def test_a_replica_spans_nodes(seen):
    (rank, head), node = seen["gang"]
    assert (rank, head) == ("0/3", f"10.77.0.{node[-1]}")


def test_every_node_reads_the_latest_value_of_every_node(seen):
    assert seen["values"] == {node: [[3, 4, 5], [2, 2, 2], [3, 4, 5]] for node in NODES}


def test_a_large_value_outlives_the_daemon_of_its_keys_home(seen):
    assert seen["daemon_loss"] == list(range(12))


def test_a_lost_node_takes_its_values_and_no_call_or_wait(seen):
    after = seen["node_loss"]
    assert after["own"] == [1, 1, "lost"] and set(after["spread"]) == {1, "lost"} and after["again"] == 5
    assert after["later"] == list(range(9)) and after["calls"] == NODES[:2]
