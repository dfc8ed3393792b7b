"""What a later run asks a service again."""

import json
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

import rhapsody as rh
from rhapsody.journal import owner
from support import MOCK_SERVER, until

SCRIPT = """
import json, os, sys, time
import psutil
import rhapsody as rh

items, pause_at = map(int, sys.argv[1:])

class Model:
    def __call__(self, inputs):
        with open("asked", "a") as file:
            file.write("".join(f"{value['n']}\\n" for value in inputs))
        return [2 * value["n"] for value in inputs]

def megabytes():
    ours = [psutil.Process(), *psutil.Process().children(recursive=True)]
    ours = [one for one in ours if not any(word in one.name() for word in ("raylet", "gcs_server"))]
    return sum(one.memory_full_info().uss for one in ours) / 1e6

with rh.Session("run", cores=2) as s, open("out", "w") as out:
    model = s.start(rh.Service("model", model=Model, resume=True, max_batch=64))
    sizes = []
    for done, answer in enumerate(model.map({"n": n, "prompt": f"{n % 7} " * 20} for n in range(items)), 1):
        print(answer, file=out)
        if done % (items // 10) == 0:
            sizes.append(megabytes())
        if done == pause_at:
            open("halfway", "w").close()
print(json.dumps(sizes))
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("items", [40_000, pytest.param(1_000_000, marks=pytest.mark.soak)])
def test_a_map_runs_in_flat_memory_and_goes_on_after_kill_9(items):
    Path("script.py").write_text(SCRIPT)
    argv = [sys.executable, "script.py", str(items), str(items // 2)]
    with subprocess.Popen(argv) as first:
        until(Path("halfway").exists, 600)
        first.kill()
    assert first.returncode == -9
    until(lambda: not owner.live_owner(Path("run")))
    sizes = json.loads(subprocess.run(argv, check=True, stdout=subprocess.PIPE).stdout)
    assert Path("out").read_text().split() == [str(2 * n) for n in range(items)]
    asked = Counter(Path("asked").read_text().split())
    assert len(asked) == items and asked.total() - items <= 512
    # The gateway starts with the first item that does not replay. In a short run, so may the model.
    for phase in (sizes[1:5], sizes[5:]) if items == 1_000_000 else ():
        assert max(phase) - min(phase) < 5, sizes


@pytest.mark.parametrize(
    "fields",
    [
        {"command": ["bash", "-c", "true > log; exec ./serve --port {port} 'model.py' 2>>log"]},
        {"command": "./serve --port {port} -m model"},
        {"command": "./serve --port {port} model:app"},
        {"command": "./serve --port {port}", "env": {"WEIGHTS": "model.py"}},
    ],
    ids=["script", "module", "application", "env"],
)
def test_a_servers_answers_are_stale_when_a_file_that_it_names_has_changed(fields):
    Path("serve").write_text(f'#!/bin/sh\nexec {shlex.join(MOCK_SERVER[:2])} --port "$2"')
    Path("serve").chmod(0o755)
    pids = []
    for code in ("old", None, "newer"):
        if code:
            Path("model.py").write_text(code)
        with rh.Session("run") as s:
            pids.append(s.start(rh.Service("llm", **fields)).call({})["pid"])
    assert pids[0] == pids[1] != pids[2]
