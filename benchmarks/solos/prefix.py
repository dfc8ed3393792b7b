"""Mooncake's conversation trace, through a service's URL to 8 mock servers. Run by itself, this is such a server.

Simulated: each keeps all blocks that it has seen, and takes a time for a request that goes by its output's length.
"""

import asyncio
import json
import os
import sys
import time
from collections import Counter
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import aiohttp
import traces
from aiohttp import web

import rhapsody as rh

REQUESTS, REPLICAS = 4000, 8
SPEED_UP = 40
SECONDS_PER_TOKEN = 0.03
BYTES_PER_BLOCK = 2048  # of 512 tokens

_cache: set[str] = set()


def prefix(scratch: Path) -> dict[str, list[float]]:
    with traces.trace("*conversation*.jsonl").open() as lines:
        trace = [json.loads(line) for line in islice(lines, REQUESTS)]
    blocks = [block for request in trace for block in request["hash_ids"]]
    figures = {"% of blocks seen before": [100 * (1 - len(set(blocks)) / len(blocks))]}
    with rh.Session(scratch / "run", cores=2) as session:
        for routing in ("prefix", "round_robin"):
            command = [sys.executable, __file__, "{port}"]
            server = session.start(rh.Service(routing, command=command, replicas=REPLICAS, cores=0, routing=routing))
            server.call({"prompt": "", "max_tokens": 0})  # raises if the service cannot start
            while server.replicas < REPLICAS:
                time.sleep(0.1)
            replies = asyncio.run(_replay(trace, server.url, session.token))
            server.stop()
            figures[f"% cached with {routing}"] = [100 * sum(cached for _, cached in replies) / len(blocks)]
            busiest = max(Counter(replica for replica, _ in replies).values())
            figures[f"requests of the busiest with {routing}"] = [busiest]
    return figures | {"requests of the mean replica": [len(trace) / REPLICAS]}


async def _replay(trace: list[Any], url: str, token: str) -> list[tuple[int, int]]:
    async def ask(request: Any) -> tuple[int, int]:
        await asyncio.sleep(request["timestamp"] / 1000 / SPEED_UP)
        prompt = "".join(f"{block} ".ljust(BYTES_PER_BLOCK, "x") for block in request["hash_ids"])
        async with http.post(url, json={"prompt": prompt, "max_tokens": request["output_length"]}) as reply:
            replica, cached = await reply.json()
        return replica, cached

    headers, unlimited = {"Authorization": f"Bearer {token}"}, aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(headers=headers, connector=unlimited, raise_for_status=True) as http:
        return await asyncio.gather(*map(ask, trace))


async def _answer(request: web.Request) -> web.Response:
    order = await request.json()
    prompt = order["prompt"]
    blocks = [prompt[start : start + 16] for start in range(0, len(prompt), BYTES_PER_BLOCK)]
    cached = len(list(takewhile(_cache.__contains__, blocks)))
    _cache.update(blocks)
    await asyncio.sleep(order["max_tokens"] * SECONDS_PER_TOKEN / SPEED_UP)
    return web.json_response([os.getpid(), cached])


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/", _answer)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
