"""The children of one attempt, and the link to the controller that a warm worker keeps from one to the next."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rhapsody.children.child_future import ChildFuture
from rhapsody.children.loan import Loan, Pin
from rhapsody.client.link import Link
from rhapsody.errors import TaskFailed
from rhapsody.messages.allocation import Place, Shape
from rhapsody.messages.base import Message
from rhapsody.messages.control import ClaimIds
from rhapsody.messages.tasks import CHILD_IDS_PER_CLAIM, Replays, Settled
from rhapsody.messages.values import Failure
from rhapsody.submitting.tracker import Tracker, pack
from rhapsody.wire import sockets

_URGENT_BELOW = 4
_OUT_OF_REACH = Failure("shutdown", "the controller is out of reach")


class Uplink:
    """Iterating gives ids for children."""

    def __init__(self, place: Place) -> None:
        self.trackers: set[ChildTracker] = set()
        """More than one where tasks share a process."""
        self.settling = threading.RLock()
        self._claiming = threading.Lock()
        self._claimed: Iterator[int] = iter(())
        sock = sockets.dial(place, place.head, sockets.CONTROLLER)
        self.link = Link(sock, self._on_message, self._on_close, pack)
        self.link.open()

    def __iter__(self) -> Iterator[int]:
        return self

    def __next__(self) -> int:
        with self._claiming:
            while (claimed := next(self._claimed, None)) is None:
                first = self.link.ask(ClaimIds(0)).answer
                if first is None:
                    raise TaskFailed(f"the run has ended: {_OUT_OF_REACH.message}", "shutdown")
                self._claimed = iter(range(first, first + CHILD_IDS_PER_CLAIM))
            return claimed

    def _on_message(self, message: Message) -> None:
        if isinstance(message, Settled | Replays):
            with self.settling:
                for tracker in self.trackers:
                    if isinstance(message, Replays):
                        tracker.note_replays(message)
                    tracker.settle(message.outcomes)

    def _on_close(self) -> None:
        with self.settling:
            for tracker in self.trackers:
                tracker.trouble = _OUT_OF_REACH
                tracker.end_pending()


class ChildTracker(Tracker):
    _future_type = ChildFuture

    def __init__(self, place: Place, uplink: Uplink, who: tuple[int, int, int], pin: Pin) -> None:
        """`who` is the parent's task, attempt and rank."""
        super().__init__(place.run_dir)
        self.place, self.link = place, uplink.link
        self._ids = self._uplink = uplink
        self._urgent_below = _URGENT_BELOW
        self._fitting.add(Shape())  # since the parent fits
        self.loan = Loan(uplink.link, who, pin)
        self._parent = who
        with uplink.settling:
            uplink.trackers.add(self)

    @contextmanager
    def waiting(self, timeout: float | None, succeeded: Callable[[], bool]) -> Iterator[None]:
        if timeout is not None and timeout <= 0:
            self.watch()
            yield
            return
        timed = timeout is not None
        deadline = None if timeout is None else time.monotonic() + min(timeout, threading.TIMEOUT_MAX)
        self.loan.begin_wait(timed)
        try:
            yield
        finally:
            patience = None if deadline is None else deadline - time.monotonic()
            self.loan.end_wait(timed, patience if succeeded() else 0)

    def watch(self) -> None:
        self.loan.watch(lambda: bool(self.pending))

    def close(self) -> None:
        """The core cancels what is left when it hears that the attempt has ended."""
        self.loan.close()
        with self._uplink.settling:
            self._uplink.trackers.discard(self)
            self.callbacks.discard()
            self.end_pending()
