"""A run that serves, as a client sees it."""

import json
import os
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from rhapsody.journal import access
from support import until

UNFINISHED = ("waiting", "ready", "running")


class Api:
    def __init__(self, run_dir, role="token"):
        self.run_dir = Path(run_dir)
        self.access = json.loads((self.run_dir / "api.json").read_text())
        headers = {"Authorization": f"Bearer {self.access[role]}"}
        self.http = httpx.Client(base_url=self.access["url"], headers=headers, timeout=100, trust_env=False)

    def ask(self, method, path, body=None, status=200, key=None, **query):
        headers = {"Idempotency-Key": key} if key else {}
        reply = self.http.request(method, f"/v1/{path}", json=body, params=query or None, headers=headers)
        assert reply.status_code == status, reply.text
        return reply.json() if reply.content else None

    def get(self, path, **query):
        return self.ask("GET", path, **query)

    def post(self, body, status=201, **more):
        return self.ask("POST", "tasks", body, status, **more)

    def ended(self, task):
        found = self.get(f"tasks/{task['id']}", wait=60)
        assert found["state"] not in UNFINISHED, found
        return found

    def run(self, body):
        return self.ended(self.post(body))

    def running(self, task):
        return until(lambda: (found := self.get(f"tasks/{task['id']}"))["state"] == "running" and found)

    def refused(self, method, path, body=None, status=422, **more):
        error = self.ask(method, path, body, status, **more)["error"]
        assert error["code"] == status and error["fix"] and error["message"].startswith(f"{error['field']}: ")
        assert error["message"].endswith(error["fix"])
        return error


def gated(gate, **fields):
    """A task that ends when the file exists."""
    return {"shell": 'echo at the gate; until [ -e "$1" ]; do sleep 0.02; done', "args": [str(gate)], **fields}


@contextmanager
def serving(run_dir="run", *arguments, code=0, cwd=None):
    """`rhapsody serve`, which is shut down at the end of the block unless it has ended."""
    command = [sys.executable, "-m", "rhapsody", "serve", run_dir, "--cores", "2", *arguments]
    with open(log := Path(f"{run_dir}.err"), "w") as stderr:
        env = os.environ | {"RHAPSODY_SYSFS": "/nowhere"}
        # A shell has what it runs in the background ignore SIGINT.
        process = subprocess.Popen(["env", "--default-signal=INT", *command], stderr=stderr, cwd=cwd, env=env)
    try:
        until(lambda: access.of_live_run(Path(run_dir)) or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        api = Api(run_dir)
        api.process, api.log = process, log
        yield api
        if process.poll() is None and code in (0, 1):
            api.ask("POST", "shutdown", {"now": True}, 202)
        assert process.wait(60) == code, log.read_text()
        assert "Traceback" not in Path(run_dir, "rhapsody.log").read_text()
    finally:
        process.kill()
        process.wait()
        until(lambda: not access.owner.live_owner(Path(run_dir)))


def out_of_time(api):
    api.process.send_signal(signal.SIGUSR1)
    api.process.wait(60)


def server_of(script):
    return next(child for child in psutil.Process(script).children() if "rhapsody.api" in child.cmdline())
