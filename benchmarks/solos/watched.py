"""The no-op race, alone and with an audience. Run by itself, this is the audience."""

import asyncio
import os
import subprocess
import sys
import time
from pathlib import Path

import aiohttp
import timing
from workloads import WORKERS, check, echo

import rhapsody as rh
from solos.posted import Client

LISTENERS, TURNS, MILLION = 20, 7, 1_000_000
REFRESH = ("/v1/status", "/v1/timeline", "/v1/tasks?order=desc&limit=15")
"""What the dashboard asks for, as in api/page."""
REFRESH_SECONDS = 2


def watched(scratch: Path) -> dict[str, list[float]]:
    alone, with_audience = [], []
    for turn in range(TURNS):
        with rh.Session(scratch / f"alone-{turn}", cores=WORKERS) as session:
            alone += timing.executor_rates(session, echo)
        with rh.Session(scratch / f"watched-{turn}", cores=WORKERS, serve=True) as session:
            command, env = [sys.executable, "-m", "solos.watched", session.url], os.environ | {"TOKEN": session.token}
            with subprocess.Popen(command, env=env, stdout=subprocess.PIPE) as audience:
                assert audience.stdout and audience.stdout.readline()
                with_audience += timing.executor_rates(session, echo)
                check(None, audience.poll())
                audience.kill()
    return {"no-ops/s alone": alone, "no-ops/s watched": with_audience} | _refreshes(scratch)


def _refreshes(scratch: Path) -> dict[str, list[float]]:
    with rh.Session(scratch / "million", cores=WORKERS, serve=True) as session:
        check(MILLION, sum(1 for _ in session.map(echo, range(MILLION), buffersize=20_000)))
        client, times = Client(session.url, session.token), []
        check(MILLION, client.ask(REFRESH[0])["tasks"]["done"])
        for _ in range(timing.ROUNDS):
            start = time.perf_counter()
            for path in REFRESH:
                client.ask(path)
            times.append((time.perf_counter() - start) * 1000)
    return {"ms for a refresh at 1,000,000 tasks": times}


async def _watch(url: str) -> None:
    async def listen() -> None:
        async with http.get(f"{url}/v1/events/stream") as stream:
            await listening.wait()
            async for _ in stream.content:
                pass
        raise ConnectionError("the stream has ended")

    async def get(path: str) -> None:
        async with http.get(url + path) as reply:
            await reply.json()

    async def refresh() -> None:
        await listening.wait()
        print("watching", flush=True)
        while True:
            await asyncio.gather(*map(get, REFRESH))
            await asyncio.sleep(REFRESH_SECONDS)

    listening, headers = asyncio.Barrier(LISTENERS + 1), {"Authorization": f"Bearer {os.environ['TOKEN']}"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as http:
        await asyncio.gather(refresh(), *(listen() for _ in range(LISTENERS)))


if __name__ == "__main__":
    asyncio.run(_watch(sys.argv[1]))
