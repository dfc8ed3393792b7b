"""Submitting tasks over REST, and following them."""

import importlib
import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import rhapsody as rh
from served import Api, gated
from support import ROOT, cli, until


def test_a_function_a_command_and_a_script_give_their_results(api):
    assert api.run({"function": "work:add", "args": [2], "kwargs": {"b": 3}})["result"] == 5
    assert api.run({"function": "work:rank"})["result"] == [0, 1]
    result = api.run({"command": "echo 'a  b'", "args": [1.5, True, "$HOME"]})["result"]
    assert result == {
        "returncode": 0,
        "workdir": str(api.folder),
        "stdout": "a  b 1.5 true $HOME\n",
        "stderr": "",
        "truncated": False,
    }
    script = {
        "shell": 'echo "$A$1" {x} {{y}} >&2',
        "args": ["; b"],
        "env": {"A": "010"},
        "memory": "1 MiB",
        "timeout": "1 min",
    }
    assert api.run(script)["result"]["stderr"] == "010; b {x} {{y}}\n"


@pytest.mark.parametrize(
    "value", [None, "1", "null", "", "é\n\0", 1e-7, 2**70, False, [[], {}], {"a": {"b": [1.0]}}, "{x}"]
)
def test_json_arrives_and_returns_as_it_is(api, value):
    found = api.post({"function": "work:echo", "args": [value]}, wait=60)
    assert found["state"] == "done" and repr(found["result"]) == repr(value)


def test_results_that_json_lacks(api):
    expected = {"array": [[1, 0], [0, 1]], "nan": None, "point": {"x": 0.5}, "3": ["YQ==", "/a"]}
    assert api.run({"function": "work:odd"})["result"] == expected
    for body, cause in [
        ({"function": "work:opaque"}, "object has no form"),
        ({"function": "work:text", "args": [2**21]}, "1 MiB"),
    ]:
        found = api.run(body)
        assert found["state"] == "done" and found["result"] is None and cause in found["result_omitted"]
    loud = api.run({"command": "seq 100000"})["result"]
    assert loud["truncated"] and len(loud["stdout"]) == 16 << 10 and loud["stdout"].endswith("\n100000\n")


def test_a_failure_has_its_cause_and_fails_its_dependents(api):
    failed = api.run({"function": "work:fail", "retries": 1})
    assert (failed["state"], failed["attempts"], failed["error"]["reason"]) == ("failed", 2, "raised")
    assert failed["why"].endswith("raised ValueError: no good") and "in fail" in failed["error"]["detail"]
    assert api.get(f"tasks/{failed['id']}/logs")["text"] == "about to\n" * 2
    assert api.get(f"tasks/{failed['id']}/logs", attempt=2)["text"] == "about to\n"
    later = api.run({"command": "true", "after": failed["id"]})
    assert later["error"]["reason"] == "dependency" and "no good" in later["why"]
    assert api.run({"shell": "exit 3"})["error"]["returncode"] == 3


def test_a_list_with_a_sweep_and_dependencies(api):
    sweep = {"name": "part", "function": "work:add", "for_each": {"a": {"from": 1, "to": 2, "step": 0.5}}}
    words = {
        "command": "echo {T} {word}",
        "for_each": {"T": {"from": "1.50", "to": 1.5}, "word": ["a b"]},
        "after": "part",
    }
    *parts, total, echo = api.post([sweep, {"function": "work:total", "args": [{"result_of": "part"}]}, words])
    assert api.ended(total)["result"] == 7.5 and api.ended(total)["after"] == [part["id"] for part in parts]
    assert api.ended(echo)["result"]["stdout"] == "1.50 a b\n"
    assert api.run({"command": "echo", "args": [{"result_of": total["id"]}]})["result"]["stdout"] == "7.5\n"


def test_the_manuals_list_and_error(api):
    example, error = map(json.loads, re.findall(r"(?s)```json\n(.*?)```", (ROOT / "docs/rest.md").read_text()))
    (api.folder / "analysis.py").write_text("def summarise(runs, skip): return [len(runs), skip]")
    (api.folder / "in.lj").touch()
    example[0]["command"] = f"echo {example[0]['command']}"
    assert [api.ended(task)["result"] for task in api.post(example)][2] == [2, 100]
    assert api.refused("POST", "tasks", [{"command": "ls"}, {"command": "ls", "rank": 2}]) == error["error"]


def test_a_task_says_why_it_waits_and_can_be_cancelled(api):
    wide, queued, later = api.post(
        [gated("never", cores=2, name="wide"), {"command": "true"}, {"command": "true", "after": "wide"}]
    )
    assert "running on" in api.running(wide)["why"] and api.get("status")["free"]["cores"] == 0
    found = api.get(f"tasks/{queued['id']}", wait=0.2)
    assert found["state"] == "ready" and "waits for 1 core" in found["why"]
    assert api.get(f"tasks/{later['id']}")["state"] == "waiting"
    assert until(lambda: api.get(f"tasks/{wide['id']}/logs")["text"]) == "at the gate\n"
    assert "waits for 1 core" in cli("why", api.run_dir, queued["id"]).stdout
    assert api.ask("DELETE", f"tasks/{wide['id']}", queued=True)["state"] == "running"
    assert api.ask("DELETE", f"tasks/{wide['id']}")["state"] == "cancelled"
    assert [api.ended(task)["state"] for task in (queued, later)] == ["done", "failed"]
    assert api.ask("DELETE", f"tasks/{queued['id']}")["state"] == "done"


@pytest.mark.parametrize(
    ("body", "field", "words"),
    [
        ({"comand": "ls"}, "comand", "Did you mean 'command'?"),
        ({}, "body", "exactly one of"),
        ([], "body", "from 1 to 10,000"),
        ([{"command": "ls"}, 7], "[1]", "is no task"),
        ({"command": "ls > out"}, "command", "shell"),
        ({"command": "ls", "timeout": "soon"}, "timeout", "'90s'"),
        ({"command": "ls", "env": {"A": "\0"}}, "env.A", "NUL"),
        ({"command": "ls", "restart": {"when": "a", "args": "b", "signal": "NO"}}, "restart.signal", "SIGUSR1"),
        ([{"command": "ls"}, {"command": "ls", "cores": 1, "gpus": 1}], "[1].gpus", "has 0 GPUs"),
        ({"command": "ls", "ranks": 3}, "ranks", "room for 2 such ranks. Ask for"),
        ({"command": "ls", "args": [[1]]}, "args", "texts and numbers"),
        ({"command": "ls", "args": [{"a": 1}]}, "args", "text"),
        ({"command": "ls", "kwargs": {"a": 1}}, "kwargs", "only a function"),
        ({"command": "ls", "after": [10**6]}, "after", "no task 1000000"),
        ({"command": "ls", "after": [True]}, "after", "no task True"),
        ([{"name": "md", "command": "ls"}, {"command": "ls", "after": "mf"}], "[1].after", "md"),
        ({"command": "echo {t}", "for_each": {"T": [1]}}, "command", "Did you mean {T}?"),
        ({"command": "echo {T}", "for_each": {"T": {"from": 1, "to": 20000}}}, "for_each", "Split it"),
        ({"function": "wrok:add"}, "function", "Did you mean 'work'?"),
        ({"function": "work:add", "kwargs": {"c": 1}}, "kwargs", "It takes a, b"),
        ({"function": "work:echo", "runtime": "nowhere"}, "runtime", "nowhere"),
        ({"map": "m"}, "map", "only a workflow file"),
        ({"template": "sya"}, "template", "Did you mean 'say'?"),
        ({"pickle": "?", "name": "a"}, "pickle", "Base64"),
    ],
)
def test_a_mistake_names_its_field_and_nothing_is_submitted(api, body, field, words):
    before = api.get("tasks")["total"]
    error = api.refused("POST", "tasks", body)
    assert error["field"] == field and words in error["message"]
    assert api.get("tasks")["total"] == before


@pytest.mark.parametrize(
    ("method", "path", "status", "field"),
    [
        ("GET", "tasks/999999", 404, "id"),
        ("GET", f"tasks/{10**30}", 404, "id"),
        ("GET", "tasks/one", 422, "id"),
        ("GET", "tasks?state=finished", 422, "state"),
        ("GET", "tasks?wait=nan", 422, "wait"),
        ("GET", "tasks?limit=0", 422, "limit"),
        ("GET", "events?event=x", 422, "event"),
        ("GET", "task", 404, "path"),
        ("PUT", "status", 405, "method"),
        ("GET", "timeline?run=9", 404, "run"),
    ],
)
def test_other_mistakes_name_their_field(api, method, path, status, field):
    assert api.refused(method, path, status=status)["field"] == field


def test_a_body_as_people_save_it(api):
    for body in [b'\xef\xbb\xbf{"command": "true"}\r\n', b'\n {\t"command":"true", "cores": "1", "name": null}']:
        reply = api.http.post(
            "/v1/tasks?wait=60", content=body, headers={"Content-Type": "application/x-www-form-urlencoded"}
        )
        assert reply.json()["state"] == "done"
    for body in [b"", b"{'command': 'true'}", '{"command": "é"}'.encode("latin-1"), b'{"args": NaN}']:
        assert api.http.post("/v1/tasks", content=body).json()["error"]["code"] == 400


def test_a_module_that_is_written_and_changed_during_the_run(api):
    assert "no module 'late'" in api.refused("POST", "tasks", {"function": "late:f"})["message"]
    for answer in (1, 2, 3):
        (api.folder / "late.py").write_text(f"def f(): return {answer}")
        assert [api.ended(task)["result"] for task in api.post([{"function": "late:f"}] * 4)] == [answer] * 4
    (api.folder / "late.py").write_text("def f(:")
    assert "late.py:1: invalid syntax" in api.refused("POST", "tasks", {"function": "late:f"})["message"]


def test_an_edit_reaches_templates_helpers_and_workers_that_the_script_has_warmed(monkeypatch):
    def write(factor, term):
        Path("helper.py").write_text(f"TERM = {term}\ndef scaled(x): return {factor} * x")
        if factor == 1:
            Path("edited.py").write_text("from helper import TERM, scaled\ndef f(x): return scaled(x) + TERM")

    write(1, 0)
    monkeypatch.syspath_prepend(Path.cwd())
    templates = {"f": {"function": "edited:f", "parameters": {"x": "number"}}}
    with rh.Session("run", cores=1, serve={"templates": templates}) as s:
        api = Api("run")
        assert s.submit(lambda: __import__("edited").f(1)).result() == 1
        for factor, term in [(2, 0), (2, 5), (3, 7)]:
            write(factor, term)
            requests = [{"function": "edited:f", "args": [10]}, {"template": "f", "parameters": {"x": 10}}]
            assert [api.run(request)["result"] for request in requests] == [10 * factor + term] * 2
        Path("helper.py").write_text("def scaled(:")
        assert "helper.py:1" in api.refused("POST", "tasks", requests[1])["message"]
        assert api.run({"function": "builtins:abs", "args": [-1]})["result"] == 1


def test_an_edit_reaches_packages_late_imports_and_the_next_client(monkeypatch):
    Path("parcel").mkdir()
    Path("parcel/__init__.py").touch()
    Path("parcel/main.py").write_text(
        "from parcel import part\ndef f(): return part.g()\ndef late(): import lazy; return lazy.N"
    )
    Path("parcel/part.py").write_text("def g(): return 0")
    monkeypatch.syspath_prepend(Path.cwd())
    templates = {"itself": {"function": importlib.import_module("parcel.main").f}}
    client = "import parcel.main, rhapsody as rh; print(rh.connect('run').submit(parcel.main.f).result())"
    with rh.Session("run", cores=1, serve={"templates": templates}):
        api = Api("run")
        for answer in (1, 22, 333):
            Path("parcel/part.py").write_text(f"def g(): return {answer}")
            Path("lazy.py").write_text(f"N = {answer}")
            assert int(subprocess.check_output([sys.executable, "-c", client])) == answer
            requests = [{"function": "parcel.main:f"}, {"function": "parcel.main:late"}, {"template": "itself"}]
            assert [api.run(request)["result"] for request in requests] == [answer] * 3


def test_a_task_can_be_given_the_sandboxes_of_others(api):
    sweep = {"name": "md", "shell": "sleep 0.1; echo {T} >out", "sandbox": True, "for_each": {"T": [1, 2]}}
    gather = {"shell": 'for folder; do cat "$folder/out"; done', "args": [{"sandbox_of": "md"}]}
    first, _, last = api.post([sweep, gather])
    assert api.ended(last)["result"]["stdout"] == "1\n2\n"
    assert api.run(gather | {"args": [{"sandbox_of": first["id"]}]})["result"]["stdout"] == "1\n"
    assert "has no sandbox" in api.refused("POST", "tasks", gather | {"args": [{"sandbox_of": last["id"]}]})["message"]
    (swept,) = api.post(
        {"shell": "cat $1/{file}", "for_each": {"file": ["out"]}, "args": [{"sandbox_of": first["id"]}]}
    )
    assert api.ended(swept)["result"]["stdout"] == "1\n"
    restarting = api.run({"command": "true", "restart": {"when": "state.*", "args": "{file}"}})
    api.refused("POST", "tasks", gather | {"args": [{"sandbox_of": restarting["id"]}]})
    as_in_a_file = {"shell": "cat {md.workdir}/out", "after": "md"}
    assert '{"sandbox_of": "md"}' in api.refused("POST", "tasks", [sweep, as_in_a_file])["fix"]


def test_a_sweep_of_one_row_still_gives_a_list(api):
    sweep = {"name": "one", "function": "work:echo", "for_each": {"value": [4]}}
    assert api.ended(api.post([sweep, {"function": "work:echo", "args": [{"result_of": "one"}]}])[1])["result"] == [4]


@pytest.mark.parametrize(
    ("method", "path", "body", "fix"),
    [
        ("GET", "tasks?status=failed", None, "Did you mean 'state'?"),
        ("GET", "events?cursor=5", None, "after"),
        ("POST", "shutdown?now=true", None, "takes none in its URL"),
        ("POST", "tasks/1/cancel", None, "DELETE /v1/tasks/{id}"),
        ("GET", "store", None, "GET /v1/store/{key}"),
        ("POST", "tasks", {"tasks": [{"command": "ls"}]}, "without an object around it"),
        ("POST", "tasks", {"command": "ls", "idempotency_key": "k"}, "header Idempotency-Key"),
        ("POST", "tasks", {"command": "ls", "after": ["1"]}, "without quotes"),
        ("POST", "tasks", {"function": "work:add", "args": {"a": 1}}, "kwargs"),
        ("POST", "tasks", {"function": "work.add"}, "Did you mean work:add?"),
        ("POST", "tasks", {"template": "nap"}, "Give a number"),
    ],
)
def test_a_common_mistake_is_told_its_fix(api, method, path, body, fix):
    assert fix in api.http.request(method, f"/v1/{path}", json=body).json()["error"]["fix"]


def test_a_fields_name_may_be_escaped(api):
    def post(text):
        return api.http.post("/v1/tasks?wait=60", content=text).json()

    (task,) = post(r'{"command": "echo {n}", "for\u005feach": {"n": [4]}}')
    assert api.ended(task)["result"]["stdout"] == "4\n"
    assert post(rf'{{"command": "true", "\u0061fter": {task["id"]}}}')["after"] == [task["id"]]
    for parameters in ([], 0, ""):
        assert api.refused("POST", "tasks", {"command": "ls", "parameters": parameters})["field"] == "parameters"


def test_a_long_name_or_a_small_pickle_makes_no_large_reply(api):
    gate, waiting = api.post([gated("never", name="n" * 100_000), {"command": "true", "after": "n" * 100_000}])
    assert len(api.get(f"tasks/{waiting['id']}")["why"]) < 2000
    api.ask("DELETE", f"tasks/{gate['id']}")
    doubled = api.run({"function": "builtins:eval", "args": ["[x for x in [0] for _ in range(60) for x in [[x, x]]]"]})
    assert "items" in doubled["result_omitted"]


def test_pages_filters_and_events(api):
    cursor = api.get("status")["cursor"]
    ids = [
        task["id"] for task in api.post([{"name": "paged", "function": "work:echo", "args": [n]} for n in range(250)])
    ]
    page, seen = {"next": 0}, []
    while page["next"] is not None:
        page = api.get("tasks", name="paged", after=page["next"], results="json", wait=60)
        seen += [(task["id"], task["result"]) for task in page["tasks"]]
        assert page["total"] == 250 and len(page["tasks"]) <= 100
    assert seen == list(zip(ids, range(250), strict=True))
    assert [task["id"] for task in api.get("tasks", order="desc", after=ids[-1], limit=2)["tasks"]] == [
        ids[-2],
        ids[-3],
    ]
    assert api.get("tasks", name="paged", state="ready,failed")["total"] == 0
    assert api.get("tasks", ids=f"{ids[3]},{ids[1]},99999999999999999999")["total"] == 2
    assert api.get("status")["tasks_by_name"]["paged"]["done"] == 250
    events = []
    while (page := api.get("events", after=cursor, limit=77, event="submitted,done"))["events"]:
        events, cursor = events + page["events"], page["next"]
    assert sorted((one["task"], one["event"]) for one in events) == [
        (n, what) for n in ids for what in ("done", "submitted")
    ]


def test_waits_end_with_the_task(api):
    gate = Path("gate").absolute()
    slow, never = api.post([gated(gate), gated("never")])
    api.running(slow), api.running(never)
    cursor, ids = api.get("status")["cursor"], f"{slow['id']},{never['id']}"
    with ThreadPoolExecutor() as threads:
        event = threads.submit(api.get, "events", after=cursor, wait=300)
        either = threads.submit(api.get, "tasks", ids=ids, until="any", wait=300)
        assert [task["state"] for task in api.get("tasks", ids=ids, wait=0.3)["tasks"]] == ["running"] * 2
        assert not event.done() and not either.done()
        gate.touch()
        assert [(one["task"], one["event"]) for one in event.result()["events"]] == [(slow["id"], "done")]
        assert [task["state"] for task in either.result()["tasks"]] == ["done", "running"]
    api.ask("DELETE", f"tasks/{never['id']}")


def test_a_log_is_read_in_parts_without_cutting_a_character(api):
    task = api.run({"shell": "printf 'aé€%.0s' {1..500}; echo oh >&2", "stderr": "err.txt", "sandbox": True})["id"]
    text, part = "", {"next": 0, "size": 1}
    while part["next"] < part["size"]:
        part = api.get(f"tasks/{task}/logs", stream="stdout", offset=part["next"], limit=500)
        text += part["text"]
    assert text == "aé€" * 500
    assert api.get(f"tasks/{task}/logs", limit=6)["text"] == "€oh\n"


def test_the_stream_and_the_metrics_count_what_the_status_does(api):
    api.run({"command": "true"})
    status = api.get("status")
    for path, accept in [("/v1/events/stream", "*/*"), ("/v1/events", "text/event-stream")]:
        with api.http.stream("GET", path, headers={"Accept": accept}) as stream:
            frames = (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: "))
            assert stream.headers["content-type"].startswith("text/event-stream")
            until(lambda frames=frames: next(frames)["tasks"] == status["tasks"])
    samples = [
        one for family in text_string_to_metric_families(api.http.get("/metrics").text) for one in family.samples
    ]
    assert {one.labels["state"]: one.value for one in samples if one.name == "rhapsody_tasks"} == status["tasks"]
    assert [one.value for one in samples if one.name == "rhapsody_free_cores"] == [2]
    assert json.loads(cli("status", api.run_dir, "--json").stdout)["tasks"] == status["tasks"]
