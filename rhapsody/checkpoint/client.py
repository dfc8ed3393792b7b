"""`Checkpoint`: what a rank calls."""

import errno
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from operator import index
from typing import Any, NoReturn

from msgspec import convert

from rhapsody.checkpoint.arrays import Bytes
from rhapsody.checkpoint.buffers import Mappings
from rhapsody.checkpoint.decoding import Loaded
from rhapsody.checkpoint.encoding import Encoded
from rhapsody.checkpoint.sources import reader_of
from rhapsody.client import failures
from rhapsody.errors import RhapsodyError, SpecError
from rhapsody.messages.allocation import Place
from rhapsody.messages.checkpoints import (
    AwaitDurable,
    Block,
    Buffers,
    FindStep,
    Found,
    Key,
    PartSaved,
    RankQuestion,
    ReserveBuffer,
)
from rhapsody.messages.control import Reply
from rhapsody.messages.evidence import Evidence
from rhapsody.wire import sockets
from rhapsody.wire.connection import Connection

_RETRY_SECONDS = 0.2


class Checkpoint:
    """A task's saved states. Every rank saves the same steps. See docs/checkpoints.md."""

    def __init__(
        self, place: Place, who: tuple[int, int, int], evidence: Evidence | None, on_progress: Callable[[], None]
    ) -> None:
        self._place, self._who, self._evidence, self._on_progress = place, (*who, os.getpid()), evidence, on_progress
        self._mappings = Mappings(place.scratch)
        self._controller: Connection | None = None
        self._key: Key = (0, -1, 0)
        self._tickets = count(1)
        self._blocks: dict[str, Block] | None = None
        self._lock, self._user, self._is_closed = threading.Lock(), 0, False

    def save(self, step: int, state: object) -> None:
        """Returns when the state is copied. It goes to another node and to the run directory in the background."""
        if isinstance(step, bool) or not hasattr(step, "__index__") or not 0 <= index(step) < 2**63:
            raise SpecError(f"save takes a step, a whole number from 0, and then the state. It got {step!r:.80}")
        step = index(step)
        with self._alone():
            encoded = Encoded(state)
            encoded.write(self._buffer(encoded.size))
            lap, last, repeats = self._key
            key = self._key = lap + (step < last), step, repeats + 1 if step == last else 0
            blocks, self._blocks = None if encoded.blocks == self._blocks else encoded.blocks, None
            spare = self._ask(PartSaved(0, *self._who, key, encoded.size, blocks, self._evidence))
            self._blocks, self._evidence = encoded.blocks, None
            if spare:
                self._mappings.prepare(convert(spare, Buffers))

    def wait(self) -> None:
        """Returns when the last step that this rank has saved is whole in the run directory."""
        with self._alone():
            self._ask(AwaitDurable(0, *self._who))

    def restore(self) -> tuple[int, Any] | None:
        """The newest step that all ranks have saved, and this rank's state. None if there is none."""
        with self._alone():
            deadline = None
            while answer := self._ask(FindStep(0, *self._who)):
                found = convert(answer, Found)
                try:
                    sources = found.sources.items()
                    loaded = Loaded(
                        found, {rank: reader_of(at, self._place, self._on_progress) for rank, at in sources}
                    )
                except OSError as error:  # a node or a daemon has died, or a newer step has replaced this one
                    deadline = deadline or time.monotonic() + 2 * self._place.node_timeout
                    if time.monotonic() > deadline:
                        raise RhapsodyError(f"step {found.step} cannot be read: {failures.summary(error)}") from error
                    time.sleep(_RETRY_SECONDS)
                else:
                    return found.step, loaded.state()
            return None

    def __repr__(self) -> str:
        return f"<checkpoint of task {self._who[0]}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a checkpoint stays in its task. Each task has its own, at rh.context().checkpoint")

    def _close(self) -> None:
        self._is_closed = True
        self._mappings.close()
        self._hang_up()

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if self._is_closed or os.getpid() != self._who[-1]:
            raise RhapsodyError("a checkpoint works only while its task runs, and not in a process that it has forked")
        if self._user == threading.get_ident():
            raise RhapsodyError("a signal handler cannot use a checkpoint that is in use. Let it set a flag instead")
        with self._lock:
            try:
                self._user = threading.get_ident()
                self._on_progress()
                yield
            finally:
                self._user = 0
                self._on_progress()

    def _buffer(self, size: int) -> Bytes:
        is_tight = False
        while True:
            self._mappings.settle()
            buffers = convert(self._ask(ReserveBuffer(0, *self._who, size, is_tight)), Buffers)
            try:
                return self._mappings.get(buffers)
            except OSError as error:
                if error.errno not in (errno.ENOMEM, errno.ENOSPC):
                    raise
                is_tight = True

    def _ask(self, question: RankQuestion) -> Any:
        place, reply, question.ticket = self._place, None, next(self._tickets)
        controller = self._controller = self._controller or Connection(
            sockets.dial(place, place.head, sockets.CONTROLLER)
        )
        try:
            with suppress(ConnectionError):
                controller.send(question)
                reply = next(iter(controller), None)
        finally:
            if reply is None:  # also after a signal handler has raised, when the reply may be yet to come
                self._hang_up()
        if not isinstance(reply, Reply):
            raise RhapsodyError("the checkpoint is out of reach: its run has ended, or has lost this node")
        if reply.failure:
            raise (SpecError if reply.failure.reason == "unfit" else RhapsodyError)(reply.failure.message)
        return reply.answer

    def _hang_up(self) -> None:
        if self._controller:
            self._controller.socket.close()
            self._controller = None
