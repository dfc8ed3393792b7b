"""One process's access to the run's services."""

import concurrent.futures
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count, groupby
from typing import Any, NamedTuple, Protocol

from rhapsody.client import content, failures, pickling, uses
from rhapsody.client.callbacks import Callbacks
from rhapsody.client.futures import Future, recorded, when_done
from rhapsody.client.link import Link
from rhapsody.client.unretrieved import Unretrieved
from rhapsody.errors import SpecError
from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.control import Question, Reply, Scale, StartService
from rhapsody.messages.services import MOST_CALL_BYTES, Answers, Calls, Withdraw
from rhapsody.messages.values import ENDED_WITH_THE_RUN, Failure
from rhapsody.serving.formats import prompt_of, to_json
from rhapsody.serving.pool_clients import PoolClients
from rhapsody.serving.replay import Replay, Ticket, Window
from rhapsody.specs.units import format_size
from rhapsody.wire import sockets

_URGENT_BELOW = 4
"""With more calls than this in flight, a new one waits a moment for company."""

MOST_OPEN_CALLS, _MOST_OPEN_BYTES = 16_384, 1 << 30
"""Of one process at one service. With more, a new call waits."""
_LARGE_BYTES = 64 << 10
_ROOM_POLL_SECONDS = 0.002

Target = tuple[str, int]
"""A service's name and generation."""


class Recipient(NamedTuple):
    target: Target
    is_server: bool
    reads_prompts: bool


_callers: dict[str, "Caller"] = {}
_callers_lock = threading.Lock()


def _forget_in_forked_child() -> None:
    while _callers:
        _callers.popitem()[1].forked = True


os.register_at_fork(after_in_child=_forget_in_forked_child)


class CallFuture(Future):
    id: int
    recipient: Recipient
    input = prompt = b""
    needs: list[concurrent.futures.Future[Any]]
    """The futures in its input, until they are done."""
    sent = resent = False
    ticket: Ticket | None = None
    """Set if its answer is to be recorded."""

    @property
    def service(self) -> str:
        return self.recipient.target[0]

    def subject(self) -> str:
        return f"service {self.service!r}"

    def running(self) -> bool:
        return not self.done()

    def end_with(self, failure: Failure) -> None:
        self.fail(failures.to_exception(failure, self.subject(), self.source.run_dir, self.service), object())


class Owner(Protocol):
    """The session, in the process that has it."""

    link: Link
    callbacks: Callbacks
    unretrieved: Unretrieved

    def explain(self, failure: Failure) -> Failure:
        """A service that is out of reach because the run is out of time is not at fault."""

    def forget_fits(self) -> None:
        """Services keep more than they did, so what fitted may no longer."""


class Caller:
    def __init__(self, place: Place, session: Owner | None = None) -> None:
        self.place = place
        self.run_dir = place.run_dir
        self.callbacks = session.callbacks if session else Callbacks()
        self.unretrieved = session.unretrieved if session else Unretrieved()
        self.pending: dict[int, CallFuture] = {}
        self.pools = PoolClients(place)
        self.is_the_scripts = session is not None
        self._session = session
        self.replay = Replay(place, session.link) if session else None
        self._open: defaultdict[str, set[int]] = defaultdict(set)
        """By service, the calls that are with the gateway."""
        self._large: defaultdict[str, dict[int, int]] = defaultdict(dict)
        """The sizes of the large ones among them."""
        self._control = session.link if session else None
        self._gateway: Link | None = None
        self._ids, self._ended = count(), 0
        self._connecting = threading.RLock()
        self._closed = self.forked = False
        _callers[place.scratch] = self

    @staticmethod
    def of(place: Place) -> "Caller":
        with _callers_lock:
            return _callers.get(place.scratch) or Caller(place)

    def call(self, recipient: Recipient, value: object, resumes: bool = False) -> CallFuture:
        future = self.prepare(recipient, value)
        opened = self._open[future.service]
        if len(opened) >= MOST_OPEN_CALLS:
            self._wait_while(lambda: len(opened) >= MOST_OPEN_CALLS)
        self.start(future, self.replay.key_of_call(future.service, value) if resumes and self.replay else b"")
        return future

    def prepare(self, recipient: Recipient, value: object) -> CallFuture:
        """A call that holds a copy of the value, and is not sent yet."""
        future = CallFuture(self)
        future.id, future.recipient, future.needs = next(self._ids), recipient, []
        try:
            future.input = _encoded(value, recipient.is_server, future.needs)
        except Exception as error:
            how = "written as JSON" if recipient.is_server else "pickled"
            raise SpecError(f"a call to {future.subject()} cannot be {how}: {failures.summary(error)}") from error
        if recipient.reads_prompts:
            future.prompt = prompt_of(value)
        if len(future.input) > _LARGE_BYTES:
            if len(future.input) > MOST_CALL_BYTES:
                cause = f"takes at most {format_size(MOST_CALL_BYTES)}. Pass a path"
                raise SpecError(f"a call to {future.subject()} {cause}")
            large = self._large[future.service]
            self._wait_while(lambda: sum(large.copy().values()) >= _MOST_OPEN_BYTES)
        return future

    def start(self, future: CallFuture, key: bytes = b"") -> None:
        """With a key, the answer of an earlier run will do."""
        self.pending[future.id] = future
        if future.needs:
            self._send_after(future, key, len(future.needs) - 1)
        else:
            self._look_up(future, key)

    def start_together(self, futures: list[CallFuture]) -> None:
        """In one message, so that the routing sees them all."""
        self.pending |= {future.id: future for future in futures}
        self._send(futures, urgent=len(futures) > 1)

    def withdraw(self, futures: list[CallFuture]) -> None:
        """Of one service. A generator's finalizer may call this on any thread."""
        for future in futures:
            future.abandon()
        if (gateway := self._gateway) and (open_calls := [future.id for future in futures if not future.done()]):
            gateway.post(Withdraw(futures[0].service, open_calls), urgent=False)

    def start_recording(self) -> Replay:
        self.replay = self.replay or Replay(self.place, self._controller())
        return self.replay

    def ask(self, question: Question) -> Reply:
        reply = self._controller().ask(question)
        if self._session and isinstance(question, StartService | Scale):
            self._session.forget_fits()
        return reply

    def count_calls(self) -> tuple[int, int]:
        return self._ended, len(self.pending)

    def flush(self) -> None:
        if gateway := self._gateway:
            gateway.flush()

    def close(self) -> None:
        self._closed = True
        _callers.pop(self.place.scratch, None)
        self.pools.leave()
        if gateway := self._gateway:
            gateway.close()
        for call in list(self.pending):
            self._refuse(call, ENDED_WITH_THE_RUN)

    def _controller(self) -> Link:
        with self._connecting:
            if self._control is None:
                self._control = Link(sockets.dial(self.place, self.place.head, sockets.CONTROLLER))
                self._control.open()
            return self._control

    def _wait_while(self, is_full: Callable[[], bool]) -> None:
        while is_full() and not self._closed:
            self.flush()
            time.sleep(_ROOM_POLL_SECONDS)

    def _look_up(self, future: CallFuture, key: bytes) -> None:
        if key and self.replay:
            self.replay.look_up(future.service, key, partial(self._on_looked_up, future))
        else:
            self._send([future])

    def _on_looked_up(self, future: CallFuture, window: Window) -> None:
        if (answer := window.known.get(b"")) is None:
            future.ticket = window, b""
            self._send([future])
        else:
            future.succeed(answer)
            self._forget(future)

    def _send(self, futures: list[CallFuture], urgent: bool = False) -> None:
        # Under the lock, so that a call is either sent again by `_on_gateway_gone` or sent to the next gateway.
        with self._connecting:
            if self._closed:
                for future in futures:
                    self._refuse(future.id, ENDED_WITH_THE_RUN)
                return
            if self._gateway is None:
                sock = sockets.dial(self.place, self.place.node, sockets.GATEWAY)
                self._gateway = Link(sock, self._on_answers, self._on_gateway_gone, _pack)
                self._gateway.open()
            recipient, calls = futures[0].recipient, []
            opened = self._open[recipient.target[0]]
            for future in futures:
                future.sent = True
                opened.add(future.id)
                calls.append((future.id, future.input, future.prompt))
                if len(future.input) > _LARGE_BYTES:
                    self._large[future.service][future.id] = len(future.input)
            self._gateway.post((recipient, calls), urgent or len(self.pending) <= _URGENT_BELOW)

    def _send_after(self, future: CallFuture, key: bytes, last: int) -> None:
        """Sends the call once the futures in its input are done."""
        needs = future.needs
        while last >= 0 and needs[last].done():
            last -= 1
        if last >= 0:
            when_done(needs[last], lambda _: self._send_after(future, key, last))
            return
        future.needs = []
        filled = fill(future.input, needs, self.run_dir)
        if future.recipient.is_server and not isinstance(filled, Failure):
            try:
                filled = to_json(pickling.loads(filled))
            except Exception as error:
                filled = Failure(
                    "unfit", f"was not called: its input cannot be written as JSON: {failures.summary(error)}"
                )
        if isinstance(filled, Failure):
            self._refuse(future.id, filled)
        else:
            future.input = filled
            self._look_up(future, key and content.with_results(key, needs, self.run_dir))

    def _on_answers(self, message: Answers) -> None:
        pending = self.pending
        if self.replay and self.replay.is_used:
            answered = ((pending.get(call), answer) for call, answer in message.answers)
            self.replay.keep((future.ticket, answer) for future, answer in answered if future and future.ticket)
        for call, answer in message.answers:
            if isinstance(answer, Failure):
                self._refuse(call, answer)
            elif future := pending.get(call):
                future.succeed(answer)
                self._forget(future)

    def _on_gateway_gone(self) -> None:
        """Its agent starts another, which gets the open calls once more."""
        with self._connecting:
            self._gateway = None
            for call, future in list(self.pending.items()):
                if future.resent or self._closed:
                    self._refuse(call, Failure("unavailable", "is out of reach: the run or its gateway has ended"))
                elif future.sent:
                    future.resent = True
                    self._send([future])

    def _refuse(self, call: int, failure: Failure) -> None:
        if future := self.pending.get(call):
            if not future.done():
                if failure.reason == "unavailable":
                    uses.see_stopping()  # a task that handles the error would return only part of its work
                future.end_with(self._session.explain(failure) if self._session else failure)
            self._forget(future)

    def _forget(self, future: CallFuture) -> None:
        service = future.recipient.target[0]
        if len(future.input) > _LARGE_BYTES:
            self._large[service].pop(future.id, None)
        future.input = future.prompt = b""
        future.ticket = None
        self._open[service].discard(future.id)
        self._ended += self.pending.pop(future.id, None) is not None


def _encoded(value: object, as_json: bool, needs: list[concurrent.futures.Future[Any]]) -> bytes:
    """A value that holds futures is pickled in any case, and becomes JSON when they are done."""
    if not as_json:
        return pickling.dumps(value, needs)
    try:
        return to_json(value)
    except TypeError:
        with suppress(Exception):
            if (pickled := pickling.dumps(value, needs)) and needs:
                return pickled
        raise


def fill(pickled: bytes, needs: list[concurrent.futures.Future[Any]], run_dir: str) -> bytes | Failure:
    """Puts the recorded results of finished futures into the gaps that they left in a pickle."""
    results = []
    for need in needs:
        result = recorded(need, run_dir)
        if isinstance(result, Failure):
            label = need.subject() if isinstance(need, Future) else "a future"
            return Failure("dependency", f"was not called: its input needs {label}, which {result.message}")
        results.append(result)
    return pickling.with_results(pickled, results, run_dir) if results else pickled


def _pack(items: list[Any]) -> Iterator[Message]:
    """Of what `Caller` has posted to its gateway, calls in a row to one recipient become one message."""
    for recipient, group in groupby(items, lambda item: item[0] if type(item) is tuple else None):
        if recipient is None:
            yield from group
        else:
            service, generation = recipient.target
            yield Calls(service, generation, [call for _, calls in group for call in calls], recipient.is_server)
