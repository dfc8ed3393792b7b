"""Tasks over REST, beside the same from the script, and beside the bare FastAPI app that this is when it is run."""

import json
import socket
import subprocess
import sys
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

import timing
from workloads import WORKERS, echo

import rhapsody as rh

TASKS, LIST = 10_000, 1000
TURNS = 3


class Client:
    """The lightest that there is, so that it hides none of the server's time."""

    def __init__(self, url: str, token: str) -> None:
        self._http, self._headers = HTTPConnection(url.removeprefix("http://")), {"Authorization": f"Bearer {token}"}

    def ask(self, path: str, body: object = None) -> Any:
        content = None if body is None else json.dumps(body).encode()
        self._http.request(
            "POST" if content else "GET", path, content, self._headers | {"Content-Type": "application/json"}
        )
        reply = self._http.getresponse()
        if reply.status >= 300:
            raise ValueError(reply.read())
        return json.loads(reply.read())


def posted(scratch: Path) -> dict[str, list[float]]:
    figures: dict[str, list[float]] = {}
    for turn in range(TURNS):
        with rh.Session(scratch / f"served-{turn}", cores=WORKERS, serve=True) as session:
            measured = _over_rest(Client(session.url, session.token))
        with rh.Session(scratch / f"plain-{turn}", cores=WORKERS) as session:
            measured["tasks/s from the script"] = timing.executor_rates(session, echo)
        measured["ms for two bare trips"] = _bare()
        for name, rounds in measured.items():
            figures.setdefault(name, []).extend(rounds)
    return figures


def _task(x: int) -> dict[str, Any]:
    return {"function": "workloads:echo", "args": [x]}


def _one(client: Client, x: int) -> Any:
    return client.ask(f"/v1/tasks/{client.ask('/v1/tasks', _task(x))['id']}?wait=60")["result"]


def _over_rest(client: Client) -> dict[str, list[float]]:
    def in_lists(inputs: range) -> list[int]:
        """Until the client has every result."""
        lists = [
            client.ask("/v1/tasks", list(map(_task, inputs[at : at + LIST]))) for at in range(0, len(inputs), LIST)
        ]
        pages = (f"/v1/tasks?ids={','.join(str(task['id']) for task in tasks)}&limit={LIST}" for tasks in lists)
        return [task["result"] for page in pages for task in client.ask(f"{page}&results=json&wait=60")["tasks"]]

    return {
        "ms to post one and get its result": timing.latencies(lambda x: _one(client, x)),
        "tasks/s in lists": timing.fixed_rates(in_lists, TASKS),
    }


def _bare() -> list[float]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        with subprocess.Popen([sys.executable, __file__, str(listener.fileno())], pass_fds=[listener.fileno()]) as app:
            client = Client(f"127.0.0.1:{listener.getsockname()[1]}", "none")
            try:
                return timing.latencies(lambda x: _one(client, x))
            finally:
                app.kill()


if __name__ == "__main__":
    import uvicorn
    from fastapi import FastAPI

    app = FastAPI()

    @app.post("/v1/tasks")
    async def post(task: dict[str, Any]) -> dict[str, int]:
        return {"id": task["args"][0]}

    @app.get("/v1/tasks/{task}")
    async def get(task: int, wait: float = 0) -> dict[str, int]:
        return {"result": task}

    uvicorn.Server(uvicorn.Config(app, loop="asyncio", log_level="error")).run([socket.socket(fileno=int(sys.argv[1]))])
