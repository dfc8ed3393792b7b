"""Batch inference on llama.cpp. Usage: batch.py FOLDER, where fetch.sh has put the server and the model."""

import sys
from pathlib import Path

import rhapsody as rh

ROLES = [
    "You are a chemist who teaches first-year students. They have had no chemistry since school, and are short of "
    "time. Answer in one plain sentence, with no formula and no list.",
    "You advise engineers who choose materials for pipes, wires and bearings. They want to know what a material is "
    "good for, and not its history. Answer in one short sentence.",
]
METALS = ["copper", "iron", "zinc", "gold", "tin", "nickel"]

folder = Path(sys.argv[1]).absolute()
server = [folder / "bin/llama-server", "--model", folder / "smol.gguf", "--host", "{host}", "--port", "{port}"]
service = rh.Service(
    "llm",
    command=[*server, "--threads", "1", "--parallel", "1", "--ctx-size", "2048", "--metrics"],
    path="/v1/chat/completions",
    replicas=2,
    max_batch=1,  # as many as the server works on at once
    routing="prefix",
)
requests = (
    {
        "messages": [{"role": "system", "content": role}, {"role": "user", "content": f"What is {metal}?"}],
        "max_tokens": 30,
        "temperature": 0,
    }
    for metal in METALS
    for role in ROLES
)

with rh.Session() as s:
    tokens = cached = 0
    for reply in s.start(service).map(requests):
        print(" ".join(reply["choices"][0]["message"]["content"].split()))
        tokens += reply["usage"]["prompt_tokens"]
        cached += reply["usage"]["prompt_tokens_details"]["cached_tokens"]
    print(f"{cached} of {tokens} prompt tokens came from the servers' caches")
