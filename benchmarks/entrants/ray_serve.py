"""Ray Serve in its throughput mode, with no access log. Its HTTP proxy runs only for the race that uses it.

That mode routes on the caller's event loop, so even a lone call is awaited, and uvloop speeds it up.
"""

import asyncio
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import http_load
import timing
import uvloop
from workloads import IN_FLIGHT, MAX_BATCH, WORKERS, Echo

from entrants.ray_core import local_ray


def calls(scratch: Path) -> list[float]:
    with _model(scratch) as handle:
        return uvloop.run(timing.in_flight_rates(handle.remote))


def latency(scratch: Path) -> list[float]:
    with _model(scratch) as handle:
        return uvloop.run(timing.awaited_latencies(handle.remote))


def http(scratch: Path) -> list[float]:
    with _model(scratch, over_http=True):
        return asyncio.run(http_load.post_rates("http://127.0.0.1:8000", ""))


@contextmanager
def _model(scratch: Path, over_http: bool = False) -> Iterator[Any]:
    # Serve reads these on import. Direct ingress gives each replica a port of its own, and not one URL.
    os.environ.update(RAY_SERVE_THROUGHPUT_OPTIMIZED="1", RAY_SERVE_ENABLE_DIRECT_INGRESS="0")
    from ray import serve

    @serve.deployment(num_replicas=WORKERS, max_ongoing_requests=IN_FLIGHT, logging_config={"enable_access_log": False})
    class Replica:
        def __init__(self) -> None:
            self.model = Echo()

        @serve.batch(max_batch_size=MAX_BATCH, batch_wait_timeout_s=0)
        async def __call__(self, batch: list[Any]) -> list[int]:
            return self.model([await request.json() for request in batch] if over_http else batch)

    with local_ray(scratch):
        serve.start(proxy_location="HeadOnly" if over_http else "Disabled", logging_config={"enable_access_log": False})
        yield serve.run(Replica.bind(), route_prefix="/" if over_http else None)
