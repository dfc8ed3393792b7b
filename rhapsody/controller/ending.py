"""When a run ends: after the script's goodbye or out of time, and then not before its last checkpoints are durable."""

import asyncio
import time
from collections.abc import Callable

from msgspec.structs import replace

from rhapsody.core.core import Core
from rhapsody.messages.base import Message
from rhapsody.messages.control import Goodbye, Notice, Stop
from rhapsody.node import loop

GOODBYE_SECONDS = 5.0
"""How long running tasks get to end on SIGTERM, before the keepers end everything."""
KILL_SECONDS = 1.0
"""The same when time is short."""
FLUSH_SECONDS = 600.0


class Ending:
    def __init__(
        self, ended: "asyncio.Future[str]", say: Callable[[Message], None], is_flushing: Callable[[], bool]
    ) -> None:
        self.stop: Stop | None = None
        self.is_out_of_time = False
        self._ended, self._say, self._is_flushing = ended, say, is_flushing
        self._goodbye: Goodbye | None = None
        self._stopped_at = 0.0
        self._loop = asyncio.get_running_loop()

    def on_stop(self, stop: Stop) -> Stop | None:
        """Gives the one that holds from now on. Another signal changes nothing, unless it leaves less time."""
        now = time.monotonic()
        if first := self.stop:
            since = now - self._stopped_at
            if since + stop.seconds >= first.seconds:
                return None
            stop = replace(first, patience=min(first.patience, since + stop.patience), seconds=since + stop.seconds)
        else:
            self._stopped_at = now
            self._say(stop)
        self.stop = stop
        self._loop.call_at(self._stopped_at + stop.seconds + KILL_SECONDS, self._end)
        return stop

    def on_goodbye(self, goodbye: Goodbye) -> None:
        self._goodbye = goodbye
        self._loop.call_later(GOODBYE_SECONDS, self._end_unless_flushing)

    def after_round(self, core: Core, now: float) -> None:
        is_over = (self._goodbye and not core.leases.by_id) or (
            self.stop and not self._goodbye and core.walltime.is_over(now)
        )
        if is_over and not self._is_flushing():
            self._end()

    def _end_unless_flushing(self, waited: int = 0) -> None:
        if not self._is_flushing() or waited >= FLUSH_SECONDS:
            self._end()
            return
        if not waited:
            self._say(Notice("waiting for the last checkpoints to reach storage"))
        self._loop.call_later(1, self._end_unless_flushing, waited + 1)

    def _end(self) -> None:
        if self._ended.done():
            return
        if self._is_flushing():
            self._say(Notice("the run ends before its last checkpoints have reached storage"))
        self.is_out_of_time = self._goodbye is None
        reason = self._goodbye or self.stop
        assert reason
        loop.end(self._ended, reason.cause)
