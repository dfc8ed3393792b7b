"""The gateway's HTTP clients. They ignore the proxy variables."""

import asyncio
from contextlib import suppress
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import aiohttp

_IDLE_SECONDS = 2.0
"""Less than servers keep a connection, so that we do not send on one that they are closing."""
_REDIAL_SECONDS = 0.02, 0.04, 0.1, 0.25
_turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()


class _InTurn(aiohttp.TCPConnector):
    """A server whose backlog is full drops a new connection, and TCP would try again only after 1, 2, 4… seconds."""

    async def _create_connection(self, req: Any, traces: Any, timeout: Any) -> Any:
        waits = iter(_REDIAL_SECONDS)
        async with _turns.setdefault(req.port, asyncio.Lock()):
            while True:
                with suppress(TimeoutError):
                    async with asyncio.timeout(next(waits, _REDIAL_SECONDS[-1])):
                        return await super()._create_connection(req, traces, timeout)


@cache
def client(to_servers: bool) -> aiohttp.ClientSession:
    """For this node's servers, or for other nodes' gateways."""
    return aiohttp.ClientSession(
        connector=(_InTurn if to_servers else aiohttp.TCPConnector)(limit=0, keepalive_timeout=_IDLE_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
        skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
    )
