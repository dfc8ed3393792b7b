"""Servers in a workflow file, and maps from one JSON Lines file to another."""

import json
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from rhapsody.workflow.bulk import read_lines
from rhapsody.workflow.preview import preview
from support import MOCK_SERVER, cli, started, status, until

SERVICES = f"""
services:
  llm:
    command: {shlex.join(MOCK_SERVER)} --note 'a b' '{{"x":1}}'
    cores: 0
    max_batch: 1
"""
MAP = SERVICES + "tasks:\n  answers: {map: llm, from: in.jsonl, to: out/answers.jsonl%s}\n"
THEN = "  count: {shell: 'wc -l < {answers.result} >> counts', after: [answers]}\n"
RUN = ["run", "flow.yaml", "--run-dir", "run", "--cores", "2"]


def write_inputs(orders):
    Path("in.jsonl").write_text("".join(json.dumps(order | {"log": "sent"}) + "\n" for order in orders))


def outputs():
    return [line for _, line in read_lines("out/answers.jsonl")]


def test_a_killed_run_goes_on_with_the_lines_that_were_not_answered():
    Path("flow.yaml").write_text(MAP % "" + THEN)
    write_inputs({"prompt": f"{number:03}"} | ({"hold": "gate"} if number == 300 else {}) for number in range(400))
    with subprocess.Popen([sys.executable, "-m", "rhapsody", *RUN]) as first:
        started("gate")
        assert status("run")["tasks"]["running"] == 1
        first.kill()
    until(lambda: status("run")["state"] != "running")
    assert not Path("out/answers.jsonl").exists()
    Path("gate").touch()
    cli(*RUN)
    assert [(line["line"], line["output"]["prompt"]) for line in outputs()] == [(n + 1, f"{n:03}") for n in range(400)]
    assert outputs()[0]["output"]["note"] == ["a b", '{"x":1}']
    assert Counter(Path("sent.log").read_text().split()) == {f"{n:03}": 1 + (n == 300) for n in range(400)}
    assert "2 replayed" in cli(*RUN).stderr and Path("counts").read_text() == "400\n"


def test_a_line_that_fails_has_its_error_in_its_place_and_alone_is_sent_again():
    Path("flow.yaml").write_text(MAP % "" + THEN)
    write_inputs([{"prompt": "a"}, {"prompt": "b", "status": 400}, {"prompt": "c"}])
    said = cli(*RUN, code=1).stderr
    assert "1 of 3 lines failed" in said and "in.jsonl:2: service 'llm' answered 400" in said
    assert ["error" in line for line in outputs()] == [False, True, False] and not Path("counts").exists()
    Path("flow.yaml").write_text(MAP % ", return_exceptions: true" + THEN)
    cli(*RUN)
    assert Path("sent.log").read_text().split() == ["a", "b", "c", "b"] and Path("counts").read_text() == "3\n"
    assert "2 replayed" in cli(*RUN).stderr
    Path("flow.yaml").write_text(Path("flow.yaml").read_text().replace("'a b'", "another-model"))
    assert cli(*RUN).stderr.count("asked for again, since the service 'llm' has other code, arguments or files") == 1
    assert outputs()[0]["output"]["note"][0] == "another-model"


def test_a_file_that_changes_while_it_is_read_gives_no_output():
    Path("flow.yaml").write_text(MAP % "")
    write_inputs([{"hold": "gate"}])
    with subprocess.Popen([sys.executable, "-m", "rhapsody", *RUN], stderr=subprocess.PIPE, text=True) as run:
        started("gate")
        write_inputs([{}, {}])
        Path("gate").touch()
        assert "in.jsonl has changed" in run.communicate()[1]
    assert run.returncode == 1 and not Path("out/answers.jsonl").exists()


def test_lines_are_read_as_people_save_them():
    Path("in.jsonl").write_bytes('\ufeff{"a": "é\u2028"}\r\n\r\n  "text" \r\n \n[1e3]'.encode())
    assert list(read_lines("in.jsonl")) == [(1, {"a": "é\u2028"}), (3, "text"), (5, [1000.0])]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b'{"a": 1}\n{"a": 2},\n', "in.jsonl:2: "),
        (b'[\n  "a"\n]\n', "in.jsonl:1: '[' is not one value"),
        (b"What is a fermion?\n", "double quotes"),
        ('"a"\n'.encode("utf-16"), "not UTF-8"),
        (b"[NaN]", "no NaN"),
        (b"\n", "is empty"),
    ],
)
def test_a_bad_file_is_refused_before_anything_starts(refusal, content, cause):
    Path("in.jsonl").write_bytes(content)
    assert cause in refusal(MAP % "")


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{map: lm, from: in.jsonl, to: o}", "Did you mean 'llm'?"),
        ("{map: llm, from: in.jsonl}", "both from and to"),
        ("{map: llm, from: none.jsonl, to: o}", "none.jsonl: No such file"),
        ("{map: llm, from: in.jsonl, to: ./in.jsonl}", "overwrite the inputs"),
        ("{map: llm, from: in.jsonl, to: .}", "not a plain file"),
        ("{map: llm, from: in.jsonl, to: o, for_each: {n: [1, 2]}}", "several maps would overwrite"),
        ("{map: llm, from: in.jsonl, to: o, gpus: 1}", "takes no gpus"),
        ("{map: llm, from: in.jsonl, to: o, window: 0}", "window"),
        ("{command: ls, to: o}", "only a map takes to"),
    ],
)
def test_a_bad_entry_is_named(refusal, entry, cause):
    Path("in.jsonl").write_text("1")
    assert cause in refusal(f"{SERVICES}tasks:\n  a: {entry}")


def test_a_sweep_maps_what_an_earlier_task_will_write(loaded):
    text = f"""{SERVICES}tasks:
  make: {{command: "touch {{n}}.jsonl", for_each: {{n: [1, 2]}}}}
  ask: {{map: llm, from: "{{n}}.jsonl", to: "{{n}} answers.jsonl", after_each: [make]}}"""
    assert "    $ map llm from 2.jsonl to '2 answers.jsonl'" in preview(loaded(text))


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ("command: 'serve --port {prot}'", "Did you mean {port}?"),
        ("command: 'serve --port {port} > log'", "without a shell"),
        ("command: serve --port 8000", "where to listen"),
        ("command: 'serve {port}', replicas: [3, 2]", "min at most max"),
        ("command: 'serve {port}', routing: fastest", "no routing"),
        ("command: 'serve {port}', ready: health", "Start it with /"),
    ],
)
def test_a_bad_server_is_named(refusal, fields, cause):
    assert cause in refusal(f"services: {{llm: {{{fields}}}}}\ntasks: {{a: {{command: ls}}}}")


def test_a_servers_fields_are_read_as_typed(loaded):
    workflow = loaded("""
        services:
          llm: {command: [serve, --port, {port}], replicas: [1, 4], stall_timeout: 2 min, env: {H: {host}}}
        policies: {autoscale: {down: 1 min}}
        tasks: {a: {command: ls}}
    """)
    ((llm, _),) = workflow.services
    assert (llm.command, llm.replicas, llm.stall_timeout) == (("serve", "--port", "{port}"), (1, 4), 120)
    assert llm.env == {"H": "{host}"} and workflow.policies["autoscale"].down == 60
