"""A handle's `map`: a bounded stretch of the inputs is in flight, and within it prompts go out by prefix."""

import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from queue import SimpleQueue
from typing import Any

from rhapsody.client import content
from rhapsody.client.digest import hash_bytes
from rhapsody.errors import ServiceUnavailable, SpecError, TaskFailed
from rhapsody.messages.services import GAVE_UP
from rhapsody.serving.caller import Caller, CallFuture, Recipient
from rhapsody.serving.replay import Window

RECORDED_TOGETHER = 256
"""Part of the journal's format: an answer is found again only within the same stretch of so many items."""
_GATHER_SECONDS = 0.05
"""Prompts that are slow to come do not wait for each other."""
_MOST_GATHERED_BYTES = 64 << 20


class Mapping:
    def __init__(self, caller: Caller, recipient: Recipient, window: Callable[[], int], key: bytes) -> None:
        """`window` is how many items may be read ahead. With a `key`, the answers are recorded."""
        self._caller, self._window, self._key = caller, window, key
        self._recipient = recipient._replace(reads_prompts=True)
        self._routed_by_prompt = recipient.reads_prompts
        self._futures: deque[CallFuture] = deque()
        self._read = 0
        self._broken: Exception | None = None
        """What reading the inputs has raised. It comes after the outputs of those before."""
        self._recorded: Window | None = None
        self._equals: Counter[bytes] = Counter()

    def run(self, values: Iterable[Any], return_exceptions: bool) -> Iterator[Any]:
        futures, items, has_more = self._futures, iter(values), True
        try:
            while has_more or futures:
                window = self._window()
                if has_more and len(futures) <= window // 2:
                    has_more = self._read_ahead(items, window - len(futures))
                    if has_more and len(futures) <= window // 2 and not futures[0].done():
                        continue
                while futures:
                    error = futures[0].exception()
                    if error and (not return_exceptions or _ends_all(error)):
                        raise error
                    future = futures.popleft()
                    yield error or future.result()
                    if has_more and len(futures) <= window // 2 and not (futures and futures[0].done()):
                        break
            if self._broken:
                raise self._broken
        finally:
            self._caller.withdraw(list(futures))

    def _read_ahead(self, items: Iterator[Any], most: int) -> bool:
        """Whether there may be more."""
        unsent: list[CallFuture] = []
        size, deadline = 0, time.monotonic() + _GATHER_SECONDS
        try:
            for count, value in enumerate(items, 1):
                began = time.monotonic()
                if future := self._add(value):
                    unsent.append(future)
                    size += len(future.input)
                deadline += time.monotonic() - began
                if count >= most or size > _MOST_GATHERED_BYTES or began > deadline:
                    return True
            return False
        except Exception as error:
            self._broken = error
            return False
        finally:
            if unsent:
                unsent.sort(key=lambda future: future.prompt)
                for future in () if self._routed_by_prompt else unsent:
                    future.prompt = b""
                self._caller.start_together(unsent)

    def _add(self, value: object) -> CallFuture | None:
        """Gives the call if it is still to be sent."""
        caller, service = self._caller, self._recipient.target[0]
        if self._key and not self._read % RECORDED_TOGETHER:
            self._look_up_stretch()
        self._read += 1
        try:
            future = caller.prepare(self._recipient, value)
        except SpecError as error:
            future = CallFuture(caller)
            future.recipient = self._recipient
            future.fail(error, object())
            self._futures.append(future)
            return None
        self._futures.append(future)
        if future.needs:
            caller.start(future, caller.replay.key_of_call(service, value) if self._key and caller.replay else b"")
            return None
        if self._recorded:
            what = (
                hash_bytes(future.input + content.files_of(value))
                if self._recipient.is_server
                else content.content_of(value)
            )
            self._equals[what] += 1
            key = what + self._equals[what].to_bytes(2)
            if (answer := self._recorded.known.pop(key, None)) is not None:
                future.input = future.prompt = b""
                future.succeed(answer)
                return None
            future.ticket = self._recorded, key
        return future

    def _look_up_stretch(self) -> None:
        assert self._caller.replay
        found: SimpleQueue[Window] = SimpleQueue()
        key = hash_bytes(self._key + self._read.to_bytes(8))
        self._caller.replay.look_up(self._recipient.target[0], key, found.put)
        self._recorded = found.get()
        self._equals.clear()


def _ends_all(error: BaseException) -> bool:
    """A service that is gone, or a run that is out of time, is no fault of an item."""
    if isinstance(error, TaskFailed):
        return error.reason == "walltime"
    return isinstance(error, ServiceUnavailable) and GAVE_UP not in str(error)
