"""What the gateway's and the store's HTTP ports have in common: the token, the size limit and the form of errors."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator, Awaitable, Callable

from aiohttp import HttpVersion11, web
from aiohttp.http_exceptions import HttpProcessingError
from msgspec import json

from rhapsody.messages.control import Used
from rhapsody.messages.evidence import SCRIPT
from rhapsody.specs.units import format_size
from rhapsody.wire import tokens
from rhapsody.wire.asker import Asker

Handler = Callable[[web.BaseRequest, int], Awaitable[web.StreamResponse]]
"""It also gets the holder of the token."""

_MOST_REMEMBERED = 10_000

_log = logging.getLogger(__name__)
# A malformed request is its sender's concern, and its text may hold a token.
_log.addFilter(lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError)))


class Refusal(Exception):
    """Becomes the reply, in the form that OpenAI's clients show."""

    def __init__(self, status: int, message: str, headers: dict[str, str] | None = None) -> None:
        body = json.encode({"error": {"message": message, "code": status}})
        self.response = web.Response(status=status, body=body, content_type="application/json", headers=headers)


class Port:
    """Of the service that has this name, or of the store."""

    def __init__(self, name: str, secret: bytes, controller: Asker, handler: Handler) -> None:
        self._name, self._secret, self._controller, self._handler = name, secret, controller, handler
        self._holders: dict[str, int] = {}

    async def serve(self, listener: socket.socket) -> None:
        server = web.Server(
            self._handle, handler_cancellation=True, auto_decompress=False, access_log=None, logger=_log
        )
        self._server = await asyncio.get_running_loop().create_server(server, sock=listener, backlog=socket.SOMAXCONN)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        try:
            authorization = request.headers.get("Authorization", "")
            if (holder := self._holders.get(authorization)) is None:
                holder = await self._admit(authorization)
            return await self._handler(request, holder)
        except Refusal as refusal:
            if not request.content.is_eof():
                refusal.response.force_close()
            return refusal.response

    async def _admit(self, authorization: str) -> int:
        scheme, _, token = authorization.partition(" ")
        holder = tokens.holder_of(self._secret, token.strip()) if scheme.lower() == "bearer" else None
        if holder is None:
            cause = (
                f"send the run's token as 'Authorization: Bearer TOKEN'. It is s.token, or ${tokens.VARIABLE} in a task"
            )
            raise Refusal(401, cause, {"WWW-Authenticate": "Bearer"})
        if holder != SCRIPT and await self._controller.ask(Used(0, holder, self._name)) is None:
            raise Refusal(503, "the run has ended")
        if len(self._holders) >= _MOST_REMEMBERED:
            self._holders.clear()
        self._holders[authorization] = holder
        return holder


async def body_parts(request: web.BaseRequest, most: int) -> AsyncIterator[bytes]:
    size = request.content_length or 0
    if size <= most:
        if request.version == HttpVersion11 and request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        size = 0
        while (part := await request.content.readany()) and (size := size + len(part)) <= most:
            yield part
    if size > most:
        raise Refusal(413, f"a body takes at most {format_size(most)}")


async def body_of(request: web.BaseRequest, most: int) -> bytes:
    if request.content.is_eof() and request.content.total_bytes <= most:
        return request.content.read_nowait()
    return b"".join([part async for part in body_parts(request, most)])
