"""The only way to a server on this node. So it knows what the server has in hand, and whether that moves."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from rhapsody.messages.allocation import Place
from rhapsody.messages.control import Notice
from rhapsody.messages.services import Guard, ReplicaGone, ReplicaLoaded
from rhapsody.messages.values import Failure
from rhapsody.serving.gateway import vitals
from rhapsody.serving.gateway.upstream import NoAnswer, Outgoing, Upstream, send
from rhapsody.wire.channel import Channel

_READY_POLL_SECONDS = 0.1
_LOOK_SECONDS = 0.5
_LOOKS_PER_HEALTH_CHECK = 10
_PROBE_SECONDS = 5.0
_GRACE_WHILE_COMPUTING = 10
"""Times `stall_timeout`, for a server whose counters we cannot see. It may be at work on one long answer."""


class Door:
    def __init__(self, place: Place, guard: Guard, runner: Channel) -> None:
        self.service, self.replica = guard.service, guard.replica
        self.in_hand = 0
        self.queued_inside = 0
        self._place, self._guard, self._runner = place, guard, runner
        self._base, self._key = f"http://127.0.0.1:{guard.port}", {"Authorization": f"Bearer {guard.rank.key}"}
        self._closing = False
        self._moved = self._was_healthy = time.monotonic()
        self._has_metrics = True
        self._metrics: vitals.Metrics | None = None

    @asynccontextmanager
    async def send(self, outgoing: Outgoing) -> AsyncIterator[Upstream]:
        if self._closing:
            raise NoAnswer(was_reached=False)
        self.in_hand += 1
        try:
            async with send(self._base, outgoing, self._key, self._guard.server.call_timeout, self._move) as upstream:
                yield upstream
        finally:
            self.in_hand -= 1
            if self._closing:
                self.drain()

    def drain(self) -> None:
        self._closing = True
        if not self.in_hand:
            self._give_up(Failure("unavailable", "was stopped"))

    async def watch(self) -> None:
        while not await self._is_healthy():
            await asyncio.sleep(_READY_POLL_SECONDS)
        if address := await asyncio.to_thread(vitals.open_address, self._guard.rank.pid, self._guard.port):
            cause = f"listens on {address}, where others can reach it without the run's token. Give it {{host}}"
            if self._place.slurm_gpus is not None:
                self._give_up(Failure("unfit", cause))
                return
            self._runner.send(Notice(f"service {self.service!r} {cause}. In a Slurm job, this is refused"))
        self._runner.send(ReplicaLoaded(self.replica))
        self._give_up(Failure("hang", await self._until_stalled()))

    def _move(self) -> None:
        self._moved = time.monotonic()

    def _give_up(self, failure: Failure) -> None:
        self._closing = True
        self._runner.send(ReplicaGone(self.replica, failure))

    async def _until_stalled(self) -> str:
        """Calls that their callers give up on are no progress, so only idle time is taken off the clock."""
        limit, node, effort = self._guard.server.stall_timeout, self._place.node, vitals.Effort(self._guard.rank.pid)
        stalled, looked, looks = 0.0, time.monotonic(), 0
        self._was_healthy = looked
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            is_due = not looks % _LOOKS_PER_HEALTH_CHECK or looked - self._was_healthy > min(limit / 2, _PROBE_SECONDS)
            if is_due and await self._is_healthy():
                self._was_healthy = time.monotonic()
            if self.in_hand or is_due or (self._metrics and self._metrics.running):
                await self._read_metrics()
            now, looks = time.monotonic(), looks + 1
            is_needed = self.in_hand or (self._metrics and self._metrics.running)
            # Not more than one look's worth, since this process too may have been stopped.
            passed = min(now - looked, _LOOK_SECONDS + 2 * _PROBE_SECONDS)
            if self._moved >= looked:
                stalled, self._was_healthy = 0.0, now
            elif is_needed or now - self._was_healthy > min(limit, 2 * _PROBE_SECONDS):
                is_at_work = self._metrics is None and await asyncio.to_thread(effort.is_computing)
                stalled += passed / _GRACE_WHILE_COMPUTING if is_at_work else passed
            elif stalled:
                stalled = max(0.0, stalled - passed / _GRACE_WHILE_COMPUTING)
            looked = now
            if stalled > limit:
                what = "made no progress with its calls" if is_needed else "did not answer as ready"
                return f"{what} on {node} for its stall_timeout of {limit:g} s"

    async def _is_healthy(self) -> bool:
        """Unless the service names the path, a server that does not know it has answered all the same."""
        path = self._guard.server.ready
        status, _ = await self._probe(path or "/health")
        return 200 <= status < 400 or (path is None and status in (404, 405, 501))

    async def _read_metrics(self) -> None:
        if self._has_metrics:
            status, text = await self._probe("/metrics")
            before, self._metrics = self._metrics, vitals.read_metrics(text) if status == 200 else None
            self._has_metrics = status not in (404, 405, 501)
            self.queued_inside = min(self._metrics.waiting, self.in_hand) if self._metrics else 0
            if before and self._metrics and before.work != self._metrics.work:
                self._move()

    async def _probe(self, path: str) -> tuple[int, bytes]:
        """Status 0 is no answer."""
        with suppress(NoAnswer, TimeoutError):
            async with asyncio.timeout(_PROBE_SECONDS):
                async with send(
                    self._base, Outgoing("GET", path, [], b""), self._key, _PROBE_SECONDS, lambda: None
                ) as reply:
                    body = b""
                    with suppress(NoAnswer):
                        while part := await reply.read():
                            body += part
                    return reply.response.status, body
        return 0, b""
