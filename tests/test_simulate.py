"""`rhapsody simulate`, on sources whose answers can be worked out by hand."""

import gzip
import json
import time
from contextlib import suppress
from pathlib import Path

import pytest

import rhapsody as rh
from rhapsody.policies import PowerBudget
from support import MOCK_SERVER, cli, until


def simulated(source, *options):
    return json.loads(cli("simulate", source, *options, "--json").stdout)


def refusal(source, *options):
    return cli("simulate", source, *options, code=2).stderr


LOG = """\
; Version: 2.2

1 1000 0 100   4 -1 -1  4  100 -1 1  1 1 -1 -1 -1 -1 -1
3 1020 0 5.0   1 -1 -1 -1    2 -1 1 -1 1 -1 -1 -1 -1 -1
2 1010 0 50    8 -1 -1  6   -1 -1 1  2 1 -1 -1 -1 -1 -1
4 1030 0 -1    1 -1 -1  1   10 -1 5  2 1 -1 -1 -1 -1 -1
5 1030 0 0     1 -1 -1  1   10 -1 5  2 1 -1 -1 -1 -1 -1
6 1030 0 10   -1 -1 -1  0   10 -1 1  2 1 -1 -1 -1 -1 -1
7   -1 0 10    1 -1 -1  1   10 -1 1  2 1 -1 -1 -1 -1 -1
8 1040 0 10   64 -1 -1 64   10 -1 1  2 1 -1 -1 -1 -1 -1
9 1040 0 nan   1 -1 -1  1   10 -1 1  2 1 -1 -1 -1 -1 -1
10 1040
"""


@pytest.mark.parametrize("form", ["plain", "Windows", "gzip"])
def test_an_swf_log_with_all_that_real_ones_have(form):
    content = b"\xef\xbb\xbf" + LOG.replace("\n", "\r\n").encode() if form == "Windows" else LOG.encode()
    name = "log.swf.gz" if form == "gzip" else "log.swf"
    Path(name).write_bytes(gzip.compress(content) if form == "gzip" else content)
    result = simulated(name, "--nodes", 3, "--cores", 2)
    assert (result["tasks"], result["makespan"], result["mean_wait"]) == (3, 150, 30)
    assert result["utilization"] == pytest.approx((400 + 5 + 300) / (6 * 150))
    assert result["mean_bounded_slowdown"] == pytest.approx((1 + 1 + 140 / 50) / 3)
    assert sorted(result["left_out"].values()) == [1, 1, 1, 2, 2] and result["joules"] is None
    assert "1 of the jobs outran their estimate" in result["notes"][0]


def instance(*tasks):
    """Each is an id, its parents and its seconds."""
    specified = [{"id": id_, "name": id_, "parents": parents} for id_, parents, _ in tasks]
    executed = [{"id": id_, "runtimeInSeconds": seconds} for id_, _, seconds in tasks]
    workflow = {"specification": {"tasks": specified}, "execution": {"tasks": executed}}
    Path("instance.json").write_text(json.dumps({"schemaVersion": "1.5", "workflow": workflow}))
    return "instance.json"


def test_the_longest_path_in_seconds_goes_first():
    short = [("a1", [], 10), ("a2", ["a1"], 1), ("a3", ["a2"], 1), ("b1", [], 10), ("b2", ["b1"], 1), ("b3", ["b2"], 1)]
    source = instance(("long", ["first"], 100), *short, ("first", [], 1))
    assert simulated(source, "--nodes", 1, "--cores", 2)["makespan"] == 101


@pytest.mark.parametrize(
    ("tasks", "cause"),
    [
        ([("a", ["b"], 1), ("b", ["a"], 1)], "in a cycle"),
        ([("a", ["z"], 1)], "names 'z', which is no task's id"),
        ([("a", [], 1), ("a", [], 2)], "two tasks have the id 'a'"),
        ([("a", [], "long")], "runtimeInSeconds"),
        ([], "has no task to simulate"),
    ],
)
def test_a_bad_instance(tasks, cause):
    assert cause in refusal(instance(*tasks), "--nodes", 1, "--cores", 2)


FLOW = """
services:
  model: {command: "serve {port}", gpus: 1}
tasks:
  md: {command: "md {n}", cores: 3, gpus: 1, estimate: 100, for_each: {n: [1, 2, 3, 4]}}
  look: {command: "look {n}", estimate: 10, after_each: [md]}
"""


def test_a_workflow_file_on_several_sizes_with_and_without_a_budget():
    Path("flow.yaml").write_text(FLOW)
    size = "--cores", 8, "--gpus", 2
    results = simulated("flow.yaml", "--nodes", "1-2", "--nodes", "3,4", *size, "--gpu-watts", 100)
    assert [result["makespan"] for result in results] == [410, 210, 110, 110]
    assert results[2]["joules"] == 100 * (4 * 100 + 110) and "estimated" in results[2]["notes"][0]
    capped = simulated("flow.yaml", "--nodes", 4, *size, "--gpu-watts", 100, "--watts", "0.3 kW")
    assert (capped["makespan"], capped["over_budget"]) == (210, 0)
    table = cli("simulate", "flow.yaml", "--nodes", "1,2,5,6", "--cores", 8, "--gpus", 1).stdout
    assert "Ask for 5 nodes" in table and "on 1 node: no task fits: task 'md' asks for" in table


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("flow.yaml --nodes 2", "give the allocation's size"),
        ("flow.yaml --nodes 0,x --cores 8", "--nodes: '0' is not a count"),
        ("flow.yaml --nodes 1 --cores 8", "service 'model' asks for"),
        ("flow.yaml --nodes 1 --cores 8 --gpus 4 --watts 500", "a budget needs the watts"),
        ("flow.yaml --nodes 9 --cores 8 --gpus 4 --watts 500 --node-watts 100", "is under the 900 W"),
        ("flow.yaml --nodes 1 --cores 8 --watts lots", "--watts: 'lots' is not a power"),
        ("flow.yaml --nodes 1 --cores 8 --gpu-watts 5 --idle-gpu-watts 9", "--idle-gpu-watts is more than --gpu-watts"),
        ("bare.yaml --nodes 1 --cores 8", "bare.yaml:1: tasks.t: a simulation needs its duration"),
        ("script.py --nodes 1 --cores 8", "run it once and give its run directory"),
        ("missing.swf --nodes 1 --cores 8", "does not exist"),
        (". --nodes 1 --cores 8", "is not a run directory"),
    ],
)
def test_bad_input(arguments, cause):
    Path("flow.yaml").write_text(FLOW)
    Path("bare.yaml").write_text("tasks: {t: {command: date}}")
    Path("script.py").touch()
    assert cause in refusal(*arguments.split())


def test_a_recorded_script_waits_for_its_rounds_also_after_a_resume(monkeypatch, tmp_path):
    monkeypatch.setenv("RHAPSODY_SYSFS", str(tmp_path))

    def campaign(rounds):
        with rh.Session("run", cores=2, policies=[PowerBudget("1 kW", node_watts=10, core_watts=100)]) as s:
            for number in range(rounds):
                for future in [s.submit(rh.Task(command=["sleep", "1"], name=f"r{number}")) for _ in range(4)]:
                    future.result()
            never = s.submit(rh.Task(function=time.time, after=[s.submit(rh.Task(command=["false"]))]))
            assert never.exception() and s.submit(abs, 1).result()

    with suppress(rh.TaskFailed):
        campaign(2)
    own, wide = simulated("run", "--nodes", "1,8")
    assert own["makespan"] == pytest.approx(2 * wide["makespan"], rel=0.2) and wide["makespan"] > 2
    assert (own["tasks"], own["left_out"]) == (10, {"did not run to an end": 1})
    assert own["joules"] == pytest.approx(200 * own["makespan"] * own["utilization"] + 10 * own["makespan"], rel=0.05)
    with suppress(rh.TaskFailed):
        campaign(3)
    assert simulated("run")["tasks"] == 14


def test_a_recorded_parent_lends_its_core_to_each_round_of_children():
    def parent():
        time.sleep(0.5)
        for _ in range(2):
            for child in [rh.context().submit(time.sleep, 0.5) for _ in range(4)]:
                child.result()

    with rh.Session("run", cores=2) as s:
        s.submit(abs, s.submit(lambda _: 1, s.submit(parent)))
    own, wide = simulated("run", "--nodes", "1,2")
    assert own["tasks"] == 11 and own["makespan"] - wide["makespan"] == pytest.approx(1, abs=0.25)


def test_a_recorded_service_holds_its_cores_only_until_it_was_stopped():
    with rh.Session("run", cores=2) as s:
        for name in "ab":
            server = s.start(rh.Service(name, command=MOCK_SERVER, cores=2))
            began = time.time()
            until(lambda server=server: server.replicas)
            lived = time.time() - began
            server.stop()
            s.submit(rh.Task(command=["sleep", "0.2"], cores=2)).result()
    result = simulated("run")
    assert (result["tasks"], result["left_out"]) == (2, {})
    assert result["utilization"] * result["makespan"] > lived + 2 * 0.2


def test_a_workflow_file_in_json_with_a_pool_that_grows():
    task = {"function": "builtins:print", "args": ["{n}"], "runtime": "pool", "estimate": 100}
    pool = {"runtime": "dask", "replicas": [1, 4]}
    flow = {"services": {"pool": pool}, "tasks": {"t": task | {"for_each": {"n": [1, 2, 3, 4]}}}}
    Path("flow.json").write_text(json.dumps(flow))
    assert 100 < simulated("flow.json", "--nodes", 1, "--cores", 4)["makespan"] < 110
