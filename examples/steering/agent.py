"""A language model picks and launches the next simulation. Usage: agent.py FOLDER, as filled by ../llm/fetch.sh

The model is small, and is trusted with nothing. Its output is held to the template's schema, narrowed to the middle
of the temperatures that are still open. The token that launches its picks can only fill in that template.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

import yaml

import rhapsody as rh

GRID = [round(0.5 + 0.025 * step, 3) for step in range(17)]
NOISE = 0.05  # of the solid share
TASK = "You look for the temperature T at which a crystal melts. Pick the next T, near the middle of those still open."

llm = Path(sys.argv[1]).absolute()
here = Path(__file__).resolve().parent
run_dir = Path("runs/agent").absolute()
server = [llm / "bin/llama-server", "--model", llm / "smol.gguf", "--host", "{host}", "--port", "{port}"]
os.chdir(here)  # where the template's inputs are


def question(schema: dict[str, Any], findings: list[str], still_open: list[float]) -> dict[str, Any]:
    third = len(still_open) // 3  # left to itself, this model creeps up one step at a time
    narrowed = schema | {"properties": {"T": {"enum": still_open[third : len(still_open) - third]}}}
    prompt = "\n".join([*findings, f"Still open: {still_open}. Answer as JSON."])
    return {
        "messages": [{"role": "system", "content": TASK}, {"role": "user", "content": prompt}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "next", "schema": narrowed}},
        "max_tokens": 40,
        "temperature": 0,
    }


with rh.Session(run_dir, serve=yaml.safe_load((here / "melt.yaml").read_text())["serve"]) as s:
    model = s.start(rh.Service("llm", command=[*server, "--threads", "1", "--metrics"], path="/v1/chat/completions"))
    run = rh.connect(run_dir, json.loads((run_dir / "api.json").read_text())["agent_token"])
    schema, frozen, molten = run.templates()["coexist"], GRID[0], GRID[-1]
    findings: list[str] = []
    while still_open := [T for T in GRID if frozen < T < molten]:
        reply = model.call(question(schema, findings, still_open))
        picked = json.loads(reply["choices"][0]["message"]["content"])
        shares = json.loads((run.submit("coexist", **picked).result().workdir / "result.json").read_text())
        grows = shares["solid_after"] - shares["solid_before"] > NOISE
        frozen, molten = (picked["T"], molten) if grows else (frozen, picked["T"])
        findings.append(f"At T = {picked['T']} the crystal {'grows' if grows else 'melts'}.")
        print(findings[-1], flush=True)
    print(f"It melts between T = {frozen} and {molten}. That took {run.status()['agent']['used']:.4f} core-hours.")
