"""A rare word from a worker to the controller, past its agent."""

from contextlib import suppress

from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.control import Used
from rhapsody.messages.evidence import NO_TASK
from rhapsody.wire import sockets
from rhapsody.wire.connection import Connection

_reported: set[tuple[str, str]] = set()


def tell_controller(place: Place, message: Message) -> None:
    """A controller that is out of reach is the keeper's concern."""
    with suppress(OSError), sockets.dial(place, place.head, sockets.CONTROLLER) as sock:
        Connection(sock).send(message)


def report_unseen_use(place: Place, service: str) -> None:
    """By a process that is no task's own. It returns when the controller knows."""
    if (place.scratch, service) not in _reported:
        with suppress(OSError), sockets.dial(place, place.head, sockets.CONTROLLER) as sock:
            (controller := Connection(sock)).send(Used(0, NO_TASK, service))
            next(iter(controller), None)
        _reported.add((place.scratch, service))
