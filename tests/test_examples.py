"""The examples that serve and couple, as a user runs them."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from support import LLM, ROOT, cli, need, need_llm, need_two_cores


def run(example, *arguments):
    done = subprocess.run([sys.executable, ROOT / "examples" / example, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_c_solver_asks_a_surrogate_and_is_steered_through_the_store(monkeypatch):
    need("gcc", "curl-config")
    need_two_cores()
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    speeds = re.findall(r"moves at ([\d.]+)", run("coupled/steer.py"))
    assert list(map(float, speeds)) == pytest.approx([2**0.5 / 4, 2**0.5 / 2], rel=0.01)


@pytest.mark.soak
def test_batch_inference_on_a_real_model_reuses_prefixes_and_resumes(monkeypatch):
    need_llm()
    monkeypatch.setenv("RHAPSODY_RUN_DIR", "run")
    *answers, summary = run("llm/batch.py", LLM).splitlines()
    cached, tokens = map(int, re.findall(r"\d+", summary))
    assert len(answers) == 12 and "opper" in answers[0] and "ickel" in answers[-1] and cached > tokens / 2
    logs = cli("logs", "run", "llm").stdout.count("total time")
    assert logs == 12 and run("llm/batch.py", LLM).splitlines() == [*answers, summary]
    assert cli("logs", "run", "llm").stdout.count("total time") <= logs
