"""Finds a melting point by steering simulations over REST. Usage: controller.py RUN_DIR

It needs only the standard library and the agent's token. It can be stopped and started again, and it outlasts the
run's jobs: each request has an idempotency key, so no simulation runs twice.
"""

import json
import sys
import time
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

COLDEST, HOTTEST = 0.5, 0.95
PRECISION = 0.02
NOISE = 0.05  # of the solid share
AT_A_TIME = 2
PATIENCE_SECONDS = 3600  # for a job to start

ACCESS = Path(sys.argv[1], "api.json")
DIRECT = build_opener(ProxyHandler({}))  # a site's proxy cannot reach the node, and must not see the token


def ask(path: str, body: object = None, key: str = "") -> Any:
    """Reads the address anew for each try, since the next job has another."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        try:
            access = json.loads(ACCESS.read_text())
            headers = {"Authorization": f"Bearer {access['agent_token']}", "Idempotency-Key": key}
            request = Request(access["url"] + path, json.dumps(body).encode() if body else None, headers)
            with DIRECT.open(request, timeout=60) as reply:
                return json.load(reply)
        except HTTPError as refusal:
            if refusal.code != 503:
                sys.exit(json.load(refusal)["error"]["message"])
        except (OSError, HTTPException):
            pass  # between jobs
        time.sleep(1)
    sys.exit(f"no job has answered at the address in {ACCESS} for {PATIENCE_SECONDS} s")


def growth(task: int) -> float:
    """By how much the solid's share has grown."""
    while (found := ask(f"/v1/tasks/{task}?wait=30"))["state"] in ("waiting", "ready", "running"):
        pass
    if found["state"] != "done":
        sys.exit(found["why"])
    shares: dict[str, float] = ask(f"/v1/tasks/{task}/files/result.json")
    return shares["solid_after"] - shares["solid_before"]


frozen, molten = COLDEST, HOTTEST
while molten - frozen > PRECISION:
    temperatures = [round(frozen + (molten - frozen) * n / (AT_A_TIME + 1), 4) for n in range(1, AT_A_TIME + 1)]
    requests = [{"template": "coexist", "parameters": {"T": T}} for T in temperatures]
    tasks = ask("/v1/tasks", requests, key=f"coexist-{frozen}-{molten}")
    for T, task in zip(temperatures, tasks, strict=True):
        change = growth(task["id"])
        fate = "grows" if change > NOISE else "melts" if change < -NOISE else "hardly changes"
        print(f"T = {T:.3f}: the crystal {fate} ({change:+.2f})", flush=True)
        if molten > T:
            frozen, molten = (T, molten) if change > NOISE else (frozen, T)
print(f"it melts between T = {frozen:.3f} and {molten:.3f}")
