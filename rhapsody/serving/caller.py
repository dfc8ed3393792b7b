"""One process's access to the run's services."""

import concurrent.futures
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count, groupby
from operator import itemgetter
from typing import Any, Protocol

from rhapsody.client import content, failures, pickling
from rhapsody.client.callbacks import Callbacks
from rhapsody.client.futures import Future, recorded, when_done
from rhapsody.client.keys import Keys
from rhapsody.client.link import Link
from rhapsody.client.unretrieved import Unretrieved
from rhapsody.errors import SpecError
from rhapsody.journal import segments
from rhapsody.messages.allocation import Place
from rhapsody.messages.control import FindAnswer, KeepAnswer, Question, Reply, Scale, StartService, UsedUnseen
from rhapsody.messages.services import MOST_CALL_BYTES, Answers, Calls
from rhapsody.messages.values import ENDED_WITH_THE_RUN, Blob, Failure
from rhapsody.serving.pool_clients import PoolClients
from rhapsody.specs.units import format_size
from rhapsody.wire import sockets

_URGENT_BELOW = 4
"""With more calls than this in flight, a new one waits a moment for company."""

Target = tuple[str, int]
"""A service's name and generation."""

_callers: dict[str, "Caller"] = {}
_callers_lock = threading.Lock()


def _forget_in_forked_child() -> None:
    while _callers:
        _callers.popitem()[1].forked = True


os.register_at_fork(after_in_child=_forget_in_forked_child)


class CallFuture(Future):
    target: Target
    input: bytes
    sent = resent = False
    content = b""
    """Its key, if the call is recorded."""
    services: dict[str, bytes] | None = None
    """What they were when no earlier answer was found."""

    def subject(self) -> str:
        return f"service {self.target[0]!r}"

    def running(self) -> bool:
        return not self.done()

    def end_with(self, failure: Failure) -> None:
        service = self.target[0]
        self.fail(failures.to_exception(failure, self.subject(), self.source.run_dir, service), object())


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
        self._keys = Keys()
        self._reported: set[str] = set()
        self._control = session.link if session else None
        self._gateway: Link | None = None
        self._ids = count()
        self._connecting = threading.RLock()
        self._closed = self.forked = False
        _callers[place.scratch] = self

    @staticmethod
    def of(place: Place) -> "Caller":
        with _callers_lock:
            return _callers.get(place.scratch) or Caller(place)

    def call(self, target: Target, value: object, resumes: bool = False) -> CallFuture:
        future = CallFuture(self)
        future.target = target
        needs: list[concurrent.futures.Future[Any]] = []
        try:
            future.input = pickling.dumps(value, needs)
        except Exception as error:
            raise SpecError(f"a call to {future.subject()} cannot be pickled: {failures.summary(error)}") from error
        if len(future.input) > MOST_CALL_BYTES:
            raise SpecError(f"a call to {future.subject()} takes at most {format_size(MOST_CALL_BYTES)}. Pass a path")
        if resumes and self._session:
            with self._connecting:
                future.content = self._keys.next(target[0].encode() + b"\0" + content.content_of(value))
        call = next(self._ids)
        self.pending[call] = future
        if needs:
            self._send_after(call, future, needs, len(needs) - 1)
        else:
            self._look_up(call, future)
        return future

    def report_unseen_use(self, service: str) -> None:
        if service not in self._reported:
            self.ask(UsedUnseen(0, service))
            self._reported.add(service)

    def ask(self, question: Question) -> Reply:
        with self._connecting:
            if self._control is None:
                self._control = Link(sockets.dial(self.place, self.place.head, sockets.CONTROLLER))
                self._control.open()
        reply = self._control.ask(question)
        if self._session and isinstance(question, StartService | Scale):
            self._session.forget_fits()
        return reply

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

    def _look_up(self, call: int, future: CallFuture) -> None:
        if future.content and self._session:
            self._session.link.ask_then(FindAnswer(0, future.content), partial(self._on_looked_up, call, future))
        else:
            self._send(call, future)

    def _on_looked_up(self, call: int, future: CallFuture, reply: Reply) -> None:
        if reply.results:
            future.input = b""
            future.succeed(reply.results[0])
            self.pending.pop(call, None)
        elif reply.failure:
            self._refuse(call, reply.failure)
        else:
            future.services = reply.answer
            self._send(call, future)

    def _record(self, future: CallFuture, answer: Blob) -> None:
        """Ahead of whatever the script submits in reply. An answer that finds no room is asked for again next time."""
        if self._session and future.services is not None:
            with suppress(OSError):
                value = segments.to_blob(self.run_dir, self.place.node, answer) if type(answer) is bytes else answer
                self._session.link.post(KeepAnswer(future.target[0], future.content, future.services, value), False)

    def _send(self, call: int, future: CallFuture) -> None:
        # Under the lock, so that a call is either sent again by `_on_gateway_gone` or sent to the next gateway.
        with self._connecting:
            if self._closed:
                self._refuse(call, ENDED_WITH_THE_RUN)
                return
            if self._gateway is None:
                sock = sockets.dial(self.place, self.place.node, sockets.GATEWAY)
                self._gateway = Link(sock, self._on_answers, self._on_gateway_gone, _pack)
                self._gateway.open()
            future.sent = True
            self._gateway.post((future.target, (call, future.input)), len(self.pending) <= _URGENT_BELOW)

    def _send_after(
        self, call: int, future: CallFuture, needs: list[concurrent.futures.Future[Any]], last: int
    ) -> None:
        """Sends the call once the futures in its input are done."""
        while last >= 0 and needs[last].done():
            last -= 1
        if last >= 0:
            when_done(needs[last], lambda _: self._send_after(call, future, needs, last))
            return
        filled = fill(future.input, needs, self.run_dir)
        if isinstance(filled, Failure):
            self._refuse(call, filled)
        else:
            future.input = filled
            future.content = future.content and content.with_results(future.content, needs, self.run_dir)
            self._look_up(call, future)

    def _on_answers(self, message: Answers) -> None:
        for call, answer in message.answers:
            if isinstance(answer, Failure):
                self._refuse(call, answer)
            elif future := self.pending.get(call):
                future.input = b""
                if future.content:
                    self._record(future, answer)
                future.succeed(answer)
                self.pending.pop(call, None)

    def _on_gateway_gone(self) -> None:
        """Its agent starts another, which gets the open calls once more."""
        with self._connecting:
            self._gateway = None
            for call, future in list(self.pending.items()):
                if future.resent or self._closed:
                    self._refuse(call, Failure("unavailable", "is out of reach: the run or its gateway has ended"))
                elif future.sent:
                    future.resent = True
                    self._send(call, future)

    def _refuse(self, call: int, failure: Failure) -> None:
        if (future := self.pending.get(call)) and not future.done():
            future.input = b""
            future.end_with(self._session.explain(failure) if self._session else failure)
        self.pending.pop(call, None)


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


def _pack(items: list[tuple[Target, tuple[int, bytes]]]) -> Iterator[Calls]:
    for (service, generation), calls in groupby(items, itemgetter(0)):
        yield Calls(service, generation, [call for _, call in calls])
