"""`Store`: a script's or a task's way to its node's daemon. It blocks on a socket, with no thread in between."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from math import inf
from numbers import Real
from typing import Any
from weakref import WeakSet

from msgspec.structs import replace

from rhapsody.client import failures, uses
from rhapsody.client.digest import Keyed
from rhapsody.errors import RhapsodyError, SpecError, TaskFailed
from rhapsody.messages.allocation import Place
from rhapsody.messages.evidence import SCRIPT
from rhapsody.messages.store import INLINE_BYTES, STORE, Allocate, Entry, Get, Kind, Put, Request, Response
from rhapsody.store import values, writing
from rhapsody.store.memory import open_locked, segment_path
from rhapsody.wire import sockets
from rhapsody.wire.aside import report_unseen_use
from rhapsody.wire.connection import Connection

_TRIES = 3

_idle: defaultdict[str, list[Connection]] = defaultdict(list)
_open: WeakSet[Connection] = WeakSet()


def _close_in_forked_child() -> None:
    _idle.clear()
    for connection in _open:
        connection.socket.close()


os.register_at_fork(after_in_child=_close_in_forked_child)


class Store(Keyed):
    """Values in the memory of the run's nodes, by key. It can be passed to tasks."""

    key = STORE.encode()

    def __init__(self, place: Place, is_the_scripts: bool = False) -> None:
        self._place, self._is_the_scripts = place, is_the_scripts

    def put(self, key: str, value: object) -> None:
        """Copies the value, in place of any that the key had."""
        self._use(key)
        try:
            kind, parts = values.encode(value)
        except Exception as error:
            raise SpecError(f"the value for {key!r} cannot be pickled: {failures.summary(error)}") from error
        self._put_encoded(key, kind, parts)

    def _put_encoded(self, key: str, kind: Kind, parts: list[bytes | memoryview]) -> None:
        size = sum(map(len, parts))
        if size <= INLINE_BYTES:
            self._exchange(key, _ask, Put(0, key, Entry(kind, b"".join(parts))))
        else:
            self._exchange(key, self._put_in_segment, key, kind, parts, size)

    def get(self, key: str, timeout: float | None = None) -> Any:
        """Waits for the key, and leaves it there. Arrays are read-only. Raises `TimeoutError` after `timeout`."""
        return values.decode(*self._get_encoded(key, timeout))

    def _get_encoded(self, key: str, timeout: float | None) -> tuple[Kind, bytes | memoryview]:
        self._use(key)
        if timeout is not None:
            if not isinstance(timeout, Real) or timeout != timeout:
                raise SpecError(f"timeout takes seconds or None, not {timeout!r:.80}")
            timeout = None if timeout == inf else max(float(timeout), 0.0)
        task, rank, has_siblings = (SCRIPT, 0, False) if self._is_the_scripts else uses.begin_wait()
        request = Get(0, key, timeout, task, rank, timed=timeout is not None or has_siblings)
        while True:
            try:
                entry = self._exchange(key, _ask, request).entry
            except TaskFailed as error:
                if error.reason == "walltime":
                    uses.see_stopping()
                if error.reason != "deadlock" or not _has_helpers():
                    raise
                request.timed = True
                continue
            assert entry
            if (data := self._read(entry) if entry.data is None else entry.data) is not None:
                return entry.kind, data

    def delete(self, key: str) -> None:
        """A key that is not there is no error. Arrays that readers have stay as they are."""
        self._use(key)
        self._exchange(key, _ask, Put(0, key, None))

    def __repr__(self) -> str:
        return "<store>"

    def __reduce__(self) -> tuple[object, ...]:
        return _reconnect, (self._place,)

    def _disconnect(self) -> None:
        writing.forget_mappings()
        for connection in _idle.pop(self._place.scratch, ()):
            connection.socket.close()

    def _use(self, key: str) -> None:
        if cause := values.bad_key(key):
            raise SpecError(cause)
        if not self._is_the_scripts and not uses.note(STORE):
            report_unseen_use(self._place, STORE)

    def _exchange(self, key: str, talk: Callable[..., Response | None], *arguments: object) -> Response:
        """A daemon that dies is replaced, so `talk` is tried again if it loses its connection."""
        idle = _idle[self._place.scratch]
        for _ in range(_TRIES):
            try:
                connection = idle.pop()
            except IndexError:
                _open.add(connection := Connection(sockets.dial(self._place, self._place.node, sockets.STORE)))
            response = None
            try:
                response = talk(connection, *arguments)
            finally:
                if response is None:  # also after Ctrl-C, when the answer may be yet to come
                    connection.socket.close()
            if response is None:
                self._disconnect()
                idle = _idle[self._place.scratch]
                continue
            idle.append(connection)
            if response.refusal:
                raise _error(key, response)
            return response
        raise RhapsodyError("the store is out of reach: its run has ended")

    def _put_in_segment(
        self, connection: Connection, key: str, kind: Kind, parts: list[bytes | memoryview], size: int
    ) -> Response | None:
        response = _ask(connection, Allocate(0, size))
        if not (response and response.entry):
            return response
        try:
            writing.fill(segment_path(self._place.scratch, response.entry.segment), parts)
        except FileNotFoundError:
            return None
        except OSError as error:
            if error.errno is None:  # from a signal handler
                raise
            raise RhapsodyError(f"{key!r}: the store is full on {self._place.node}: {error.strerror}") from None
        return _ask(connection, Put(0, key, replace(response.entry, kind=kind)))

    def _read(self, entry: Entry) -> memoryview | None:
        """None if the value has been replaced since the daemon named it."""
        from rhapsody.store.mapping import mapped

        if (fd := open_locked(self._place.scratch, entry.segment)) is None:
            return None
        try:
            return mapped(fd, entry.size)
        finally:
            os.close(fd)


def _ask(connection: Connection, request: Request) -> Response | None:
    try:
        connection.send(request)
    except ConnectionError:
        return None
    while (messages := connection.receive()) == []:
        pass
    return messages[0] if messages else None  # type: ignore[return-value]


def _error(key: str, response: Response) -> Exception:
    if response.refusal == "deadlock":
        return TaskFailed(f"the wait for {key!r} in the store is a deadlock: {response.cause}", "deadlock")
    if response.refusal == "walltime":
        return TaskFailed(f"{key!r}: {response.cause}", "walltime")
    return (TimeoutError if response.refusal == "timeout" else RhapsodyError)(f"{key!r}: {response.cause}")


def _has_helpers() -> bool:
    """Another thread or a subprocess of the task may put what this one waits for."""
    import psutil

    threads = sum(not thread.name.startswith("rhapsody") for thread in threading.enumerate())
    with suppress(psutil.NoSuchProcess):
        return threads > 1 or any(child.status() != psutil.STATUS_ZOMBIE for child in psutil.Process().children())
    return True


def _reconnect(place: Place) -> Store:
    return Store(sockets.seen_from_here(place))
