"""One request to a server or to its node's gateway, and passing on the reply."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

import aiohttp
from aiohttp import web
from yarl import URL

from rhapsody.serving.gateway.clients import client

REPLICA = "Rhapsody-Replica"
"""In a request, it names the replica of that node which is to answer."""
RETRY = "Rhapsody-Retry"
"""In a reply, it says that the replica gave no answer, and whether it was `reached`."""
IN_HAND = "Rhapsody-In-Hand"

_OF_ONE_HOP = frozenset(
    {"authorization", "connection", "content-length", "expect", "host", "keep-alive", "proxy-authorization"}
    | {"te", "trailer", "transfer-encoding", "upgrade", REPLICA.lower(), IN_HAND.lower()}
)
_MOST_HELD_BYTES = 1 << 20
"""A reply of known length up to this is passed on whole, so that a server's death in the middle loses nothing."""
_CONNECT_SECONDS = 10.0


@dataclass(slots=True)
class Outgoing:
    method: str
    target: str
    headers: list[tuple[str, str]]
    body: bytes

    @classmethod
    def of(cls, request: web.BaseRequest, body: bytes) -> "Outgoing":
        return cls(request.method, request.rel_url.raw_path_qs, _end_to_end(request.headers), body)


class NoAnswer(Exception):
    def __init__(self, was_reached: bool) -> None:
        self.was_reached = was_reached


class Upstream:
    """A reply whose head has come."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.response = response
        self.on_progress: Callable[[], None] = lambda: None
        self.waits_for_caller = False

    async def read(self) -> bytes:
        """Empty at the end."""
        try:
            part = await self.response.content.readany()
        except aiohttp.SocketTimeoutError:
            raise
        except aiohttp.ClientError:
            raise NoAnswer(was_reached=True) from None
        if not part and not self.response.content.total_bytes and self.ends_by_closing():
            raise NoAnswer(was_reached=True)
        self.on_progress()
        return part

    def ends_by_closing(self) -> bool:
        """The end of such a reply looks like the death of its server."""
        response = self.response
        is_framed = "Content-Length" in response.headers or "Transfer-Encoding" in response.headers
        return response.status == 200 and response.method != "HEAD" and not is_framed


@asynccontextmanager
async def send(base: str, outgoing: Outgoing, headers: Mapping[str, str], seconds: float) -> AsyncIterator[Upstream]:
    """Raises `NoAnswer`, or `TimeoutError` after `seconds` without a byte. Leaving early hangs up on the server."""
    try:
        response = await client(to_servers=REPLICA not in headers).request(
            outgoing.method,
            URL(base + outgoing.target, encoded=True),
            headers=[*outgoing.headers, *headers.items()],
            data=outgoing.body or None,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=seconds),
        )
    except aiohttp.SocketTimeoutError:
        raise
    except aiohttp.ClientError as error:
        raise NoAnswer(not isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError)) from None
    async with response:
        if RETRY in response.headers:
            raise NoAnswer(response.headers[RETRY] == "reached")
        yield Upstream(response)


class Downstream:
    """The caller's side of a reply. Even its head is held back until there is a body to go with it."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        self.stream: web.StreamResponse | None = None
        """Set once something was passed on."""

    async def pass_on(self, upstream: Upstream, extra: Callable[[], Mapping[str, str]] = dict) -> web.StreamResponse:
        theirs = upstream.response
        part, length = await upstream.read(), theirs.content_length
        headers = [*_end_to_end(theirs.headers), *extra().items()]
        if not part or (length is not None and length <= _MOST_HELD_BYTES):
            while more := await upstream.read():
                part += more
            return web.Response(status=theirs.status, headers=headers, body=part)
        self.stream = stream = web.StreamResponse(status=theirs.status, headers=headers)
        stream.content_length = length
        try:
            await stream.prepare(self._request)
            while part:
                upstream.waits_for_caller = True
                await stream.write(part)
                upstream.waits_for_caller = False
                part = await upstream.read()
        except ConnectionError:
            self.cut()
        return stream

    def cut(self) -> None:
        """So that the caller cannot take what it has for the whole reply."""
        if transport := self._request.transport:
            transport.close()


def _end_to_end(headers: Mapping[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in headers.items() if name.lower() not in _OF_ONE_HOP]
