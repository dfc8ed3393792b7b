"""A service's URL on this node."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from aiohttp import web
from msgspec import DecodeError, json

from rhapsody.messages.values import Failure
from rhapsody.serving.formats import AS_JSON, AS_NPY, prompt_of
from rhapsody.serving.gateway.calls import Call
from rhapsody.serving.gateway.dispatcher import Dispatcher
from rhapsody.serving.gateway.door import Door
from rhapsody.serving.gateway.upstream import IN_HAND, REPLICA, RETRY, Downstream, NoAnswer, Outgoing
from rhapsody.wire import npy
from rhapsody.wire.http import Refusal, body_of

MOST_BODY_BYTES = 256 << 20
_MOST_OPEN_BYTES = 1 << 30
_QUEUES = 4
"""So many callers can fill their `max_queue` before any other is refused."""
_STATUSES = {"unfit": 400, "unavailable": 503, "timeout": 504}


class Front:
    def __init__(self, name: str, dispatcher: Callable[[], Dispatcher], doors: Mapping[int, Door]) -> None:
        self._name, self._dispatcher, self._doors = name, dispatcher, doors
        self._open_calls = self._open_bytes = 0

    async def handle(self, request: web.BaseRequest, holder: int) -> web.StreamResponse:
        if replica := request.headers.get(REPLICA):
            return await self._to_replica(request, replica)
        is_server = self._dispatcher().routes.server is not None
        if not is_server and request.method != "POST":
            raise Refusal(405, f"service {self._name!r} takes one input by POST, as JSON or .npy", {"Allow": "POST"})
        if self._open_bytes > _MOST_OPEN_BYTES:
            raise self._too_many()
        body = await body_of(request, MOST_BODY_BYTES)
        dispatcher = self._dispatcher()
        value = _peek(body) if dispatcher.routing.reads_prompts or b'"user"' in body else None
        user = value.get("user") if isinstance(value, dict) else None
        caller = holder, request.remote, user if isinstance(user, str) else None
        waiter: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
        call = Call(caller, 0, b"", prompt_of(value) if dispatcher.routing.reads_prompts else b"", waiter)
        if dispatcher.routes.server:
            call.request = Outgoing.of(request, body), Downstream(request)
        else:
            call.input = _form_of_reply(request, body) + body
        outcome = await self._answered(dispatcher, call, len(body))
        if isinstance(outcome, Failure):
            text = f"service {self._name!r} {outcome.message}"
            raise Refusal(_STATUSES.get(outcome.reason, 500), text)
        if isinstance(outcome, web.StreamResponse):
            return outcome
        return web.Response(
            body=outcome, content_type=npy.CONTENT_TYPE if call.input[:1] == AS_NPY else "application/json"
        )

    async def _answered(self, dispatcher: Dispatcher, call: Call, size: int) -> Any:
        most = dispatcher.routes.max_queue
        if self._open_calls >= most and (
            dispatcher.queued(call.caller) >= most or self._open_calls - dispatcher.running >= _QUEUES * most
        ):
            raise self._too_many()
        assert call.waiter
        self._open_calls += 1
        self._open_bytes += size
        try:
            dispatcher.add([call])
            return await call.waiter
        except asyncio.CancelledError:
            dispatcher.withdraw(call.caller, lambda other: other is call)
            raise
        finally:
            self._open_calls -= 1
            self._open_bytes -= size

    async def _to_replica(self, request: web.BaseRequest, replica: str) -> web.StreamResponse:
        """From the gateway of another node, which has done the queueing."""
        outgoing, downstream = Outgoing.of(request, await body_of(request, 4 * MOST_BODY_BYTES)), Downstream(request)
        door = self._doors.get(int(replica[:18])) if replica.isdecimal() else None
        try:
            if door is None or door.service != self._name:
                raise NoAnswer(was_reached=False)
            async with door.send(outgoing) as upstream:
                return await downstream.pass_on(upstream, lambda: {IN_HAND: str(door.in_hand)})
        except (NoAnswer, TimeoutError) as error:
            if downstream.stream:
                downstream.cut()
                return downstream.stream
            was_reached = isinstance(error, TimeoutError) or error.was_reached
            cause = f"replica {replica} of service {self._name!r} gave no answer"
            raise Refusal(502, cause, {RETRY: "reached" if was_reached else "unreached"}) from None

    def _too_many(self) -> Refusal:
        return Refusal(429, f"service {self._name!r} has too many calls waiting on this node", {"Retry-After": "1"})


def _peek(body: bytes) -> object:
    """What is malformed is for the replica to refuse."""
    with suppress(DecodeError, ValueError, RecursionError):
        return json.decode(body)
    return None


def _form_of_reply(request: web.BaseRequest, body: bytes) -> bytes:
    accept = request.headers.get("Accept", "")
    if npy.CONTENT_TYPE in accept:
        return AS_NPY
    return AS_NPY if body.startswith(npy.MAGIC) and "application/json" not in accept else AS_JSON
