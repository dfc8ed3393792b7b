"""The caller's side of recording a service's answers, and of getting them back in a later run."""

import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from rhapsody.client import content
from rhapsody.client.digest import hash_bytes
from rhapsody.client.keys import Keys
from rhapsody.client.link import Link
from rhapsody.journal import segments
from rhapsody.messages.allocation import Place
from rhapsody.messages.control import FindAnswers, KeepAnswers, Reply
from rhapsody.messages.values import Blob, Failure


@dataclass(slots=True, eq=False)
class Window:
    """Calls that are looked up together: one, or a stretch of a `map`."""

    service: str
    key: bytes
    services: dict[str, bytes] | None
    """What they were before the calls. None if the run has ended."""
    known: dict[bytes, Blob]


Ticket = tuple[Window, bytes]
"""A call's window, and its key there."""


class Replay:
    def __init__(self, place: Place, controller: Link) -> None:
        self.is_used = False
        self._place, self._controller = place, controller
        self._keys = Keys()
        self._lock = threading.RLock()

    def key_of_call(self, service: str, value: object) -> bytes:
        return self._next_key(service.encode() + b"\0" + content.content_of(value))

    def key_of_map(self, service: str, name: str) -> bytes:
        """By its name or else its turn. Not by its items, so that more or other items leave the answers of the rest."""
        what = os.fsencode(f"{service}\1{name}")
        return hash_bytes(what) if name else self._next_key(what)

    def look_up(self, service: str, key: bytes, then: Callable[[Window], object]) -> None:
        def on_reply(reply: Reply) -> None:
            services, keys = reply.answer or (None, ())
            then(Window(service, key, services, dict(zip(keys, reply.results or (), strict=True))))

        self.is_used = True
        self._controller.ask_then(FindAnswers(0, key), on_reply)

    def keep(self, answers: Iterable[tuple[Ticket, bytes | Failure]]) -> None:
        """Ahead of whatever the script does in reply. An answer that finds no room is asked for again next time."""
        by_window: defaultdict[Window, dict[bytes, Blob]] = defaultdict(dict)
        for (window, key), answer in answers:
            if isinstance(answer, bytes):
                with suppress(OSError):
                    by_window[window][key] = segments.to_blob(self._place.run_dir, self._place.node, answer)
        for window, values in by_window.items():
            if window.services is not None:
                self._controller.post(KeepAnswers(window.service, window.key, window.services, values))

    def _next_key(self, what: bytes) -> bytes:
        with self._lock:
            return self._keys.next(what)
