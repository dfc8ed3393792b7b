"""A mock LLM server streams to 64 clients, directly and through its URL. Run by itself, this is the server."""

import asyncio
import sys
import time
from pathlib import Path

import aiohttp
import timing
from aiohttp import web
from workloads import check

import rhapsody as rh

STREAMS, CHUNKS_PER_SECOND, CHUNKS = 64, 2000, 32
CHUNK = b'data: {"id":"%d","object":"chat.completion.chunk","choices":[{"index":0,"delta":{"content":"word"}}]}\n'


def streams(scratch: Path) -> dict[str, list[float]]:
    with rh.Session(scratch / "run", cores=2) as session:
        server = session.start(rh.Service("mock", command=[sys.executable, __file__, "{port}"], path="/port"))
        ways = {"chunks/s directly": f"http://127.0.0.1:{server.call({})}", "chunks/s through the URL": server.url}
        rates: dict[str, list[float]] = {way: [] for way in ways}
        for _ in range(timing.ROUNDS):
            for way, url in ways.items():
                rates[way].append(asyncio.run(_rate(url, session.token)))
    return rates


async def _rate(url: str, token: str, requests: int = 3) -> float:
    """Each client asks anew when its stream ends, so the time to the first chunk counts too."""

    async def client() -> None:
        for _ in range(requests):
            async with http.post(f"{url}/v1/chat/completions", json={"stream": True}) as reply:
                lines = [line async for line in reply.content if line.strip()]
            check([CHUNK % number for number in range(CHUNKS)], lines)

    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {token}"}) as http:
        start = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(STREAMS)))
        return STREAMS * requests * CHUNKS / (time.perf_counter() - start)


async def _stream(request: web.Request) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    start = time.monotonic()
    for number in range(CHUNKS):
        await asyncio.sleep(start + (number + 1) * STREAMS / CHUNKS_PER_SECOND - time.monotonic())
        await response.write(CHUNK % number + b"\n")
    return response


async def _port(request: web.Request) -> web.Response:
    return web.json_response(int(sys.argv[1]))


if __name__ == "__main__":
    app = web.Application()
    app.add_routes([web.post("/v1/chat/completions", _stream), web.post("/port", _port)])
    web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
