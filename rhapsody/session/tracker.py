"""The script's tracker. Beside outcomes, it hears how the run starts, gets on and ends."""

import _thread
import sys
import threading
import time
from collections.abc import Callable
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from rhapsody.client import failures, pickling
from rhapsody.client.definitions import fingerprint
from rhapsody.client.link import Link
from rhapsody.errors import RhapsodyError, SpecError
from rhapsody.messages import control
from rhapsody.messages.base import Message
from rhapsody.messages.records import Progress, RunEnded
from rhapsody.messages.services import ServiceFailed
from rhapsody.messages.tasks import FIRST_CHILD, Replays, Settled
from rhapsody.messages.values import STOPPED, Failure
from rhapsody.session import signals
from rhapsody.session.process import ControllerProcess, remember_job_span
from rhapsody.session.progress import Display
from rhapsody.submitting.ids import ClaimedIds
from rhapsody.submitting.tracker import Tracker, pack

if TYPE_CHECKING:
    from rhapsody.session.replay import Order
    from rhapsody.session.waiting import Lookout

_LEAST_SCRIPT_SECONDS, _MOST_SCRIPT_SECONDS = 0.5, 3.0
"""How long a script has, after a run that was out of time, before it is interrupted."""
_IDS_AT_A_TIME = 1000


class SessionTracker(Tracker):
    order: "Order"
    """Only in a run that resumes."""

    def __init__(self, run_dir: Path, process: ControllerProcess, serves: bool) -> None:
        super().__init__(str(run_dir))
        pickling.name_class = lambda cls: fingerprint(cls).key.hex()
        self.display = Display()
        self.ended: RunEnded | None = None
        self.draining = False
        """The script waits for its last tasks."""
        self.leaving = False
        """It has told the controller to end the run."""
        self.stopping = False
        """The run's time is up, and its tasks are being stopped."""
        self.left = threading.Event()
        """The script has closed the session."""
        self.count_calls: Callable[[], tuple[int, int]] = lambda: (0, 0)
        """How many of the script's calls to services have ended, and how many are open."""
        self.idle_limit: Callable[[], float | None] = lambda: None
        """While the run is left to the API's clients, for how long they may post nothing that fits."""
        self.services: set[str] = set()
        """Those that the script has started. Another's failure is the concern of the API's client."""
        self._serves = serves
        self._must_leave_by = 0.0
        self._process = process
        self._welcome: control.Welcome | None = None
        self._answered = threading.Event()
        self.link = Link(
            process.socket, self._on_message, self._on_close, pack, expects_guests=lambda: len(self.pending) < 2
        )
        self.link.open()

    def welcome(self) -> control.Welcome:
        """Waits until every node is up."""
        self._answered.wait()
        if self._welcome is None:
            assert self.trouble
            if self.trouble.reason == "unfit":
                raise SpecError(self.trouble.message)
            raise RhapsodyError(f"the run could not start: {self.trouble.message}\n{self.trouble.detail}".strip())
        # Until every core has work and more to follow, nothing is held back for a batch.
        self._urgent_below = min(2 * sum(len(node.cores) for node in self._welcome.nodes), 64)
        self.place = self._welcome.place
        self._ids = ClaimedIds(self._take_ids) if self._serves else count(self._welcome.first_id)
        return self._welcome

    @property
    def out_of_time(self) -> bool:
        return bool(self.ended and self.ended.out_of_time)

    def on_signal(self, name: str) -> None:
        """On a thread, since a handler may have interrupted the link's own code."""
        self.stopping = True
        _thread.start_new_thread(self.link.post, (control.Signalled(name),))

    def explain(self, failure: Failure) -> Failure:
        """A service that goes while the run stops has not failed by itself."""
        return STOPPED if self.stopping and failure.reason == "unavailable" else failure

    def _take_ids(self) -> range:
        """In a run that serves, where the API numbers tasks too."""
        # Without an answer the run has ended, and any unused id will do for a future that fails.
        first = self.link.ask(control.TakeIds(0, _IDS_AT_A_TIME)).answer or FIRST_CHILD - _IDS_AT_A_TIME
        return range(first, first + _IDS_AT_A_TIME)

    @cached_property
    def _lookout(self) -> "Lookout":
        from rhapsody.session.waiting import Lookout

        return Lookout(self)

    def _on_out_of_time(self, cause: str) -> None:
        from rhapsody.session import leaving

        self.trouble = Failure("walltime", f"the run is out of time, since {cause}")
        leaving.hide_tracebacks()
        if not hasattr(sys, "ps1"):
            seconds = min(max(self._must_leave_by - time.monotonic(), _LEAST_SCRIPT_SECONDS), _MOST_SCRIPT_SECONDS)
            leaving.exit_unless(self.left, seconds)

    def _resume(self) -> None:
        from rhapsody.session.replay import Order, OrderedFuture

        self.resumes, self.order, self._future_type = True, Order(self), OrderedFuture

    def _on_message(self, message: Message) -> None:
        match message:
            case Settled() if self.resumes:
                self.order.on_settled(message.outcomes)
            case Settled():
                self.settle(message.outcomes)
            case Replays():
                self.note_replays(message)
                self.order.on_replays(message)
            case Progress():
                signals.tap_new_handlers()
                self.display.update(message, *self.count_calls())
                if self.draining and not self._serves:
                    self._lookout.while_leaving(bool(message.waiting), self.count_calls()[1])
            case control.Notice():
                self.forget_fits()
                self.display.say(message.text)
            case ServiceFailed(service, failure) if not self.stopping:
                subject = f"service {service!r}"
                if service in self.services:
                    error = failures.to_exception(failure, subject, self.run_dir, service)
                    self.unretrieved.add(service, subject, error)
                self.display.say(f"{subject} {failure.message}")
            case control.Welcome():
                self._welcome = message
                if message.resumes:
                    self._resume()
                self._answered.set()
            case control.Aborted():
                self.trouble = message.failure
            case control.Stop():
                self.stopping, self._must_leave_by = True, time.monotonic() + (message.seconds or _MOST_SCRIPT_SECONDS)
            case control.JobSpan():
                remember_job_span(message.start, message.end)
            case control.Stalled():
                self._lookout.on_stalled(message, self.count_calls()[1], self.idle_limit())
            case RunEnded():
                self.ended = message

    def _on_close(self) -> None:
        self.display.clear()
        if self.resumes:
            self.order.close()
        if self.ended and self.ended.out_of_time:
            self._on_out_of_time(self.ended.cause)
        elif self.trouble is None and not (self.leaving and self.ended):
            self.trouble = Failure("shutdown", self.ended.cause if self.ended else "the controller has died")
        if self.trouble and not self.out_of_time:
            self._process.wait()
            self.trouble.detail = self._process.log_tail()
        self.end_pending()
        self._answered.set()
