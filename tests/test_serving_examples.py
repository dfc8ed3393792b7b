"""The examples that serve and couple, as a user runs them."""

import json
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


@pytest.mark.soak
def test_the_manuals_examples_with_llama_cpp(script, monkeypatch):
    def example(page, language):
        blocks = re.findall(rf"(?s)```{language}\n(.*?)```", (ROOT / "docs" / page).read_text())
        return next(block for block in blocks if "llama-server" in block)

    need_llm()
    need_two_cores()
    monkeypatch.setenv("PATH", str(LLM / "bin"), prepend=":")
    Path("smol.gguf").symlink_to(LLM / "smol.gguf")
    assert script(example("servers.md", "py")).stdout.lower().count("copper") >= 2
    Path("flow.yaml").write_text(example("workflows.md", "yaml"))
    Path("prompts.jsonl").symlink_to(ROOT / "examples/llm/prompts.jsonl")
    cli("run", "flow.yaml")
    lines = [json.loads(line) for line in Path("answers.jsonl").read_text().splitlines()]
    assert [line["line"] for line in lines if line["output"]["choices"][0]["message"]["content"]] == [1, 2, 3]
