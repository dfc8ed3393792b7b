"""A rare word from a worker to the controller, past its agent."""

import os
from contextlib import suppress

from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.control import Question, Used
from rhapsody.messages.evidence import SOME_FUNCTION
from rhapsody.wire import addresses, sockets, tokens
from rhapsody.wire.connection import Connection

_reported: set[tuple[str, str]] = set()


def tell_controller(place: Place, message: Message) -> None:
    """A controller that is out of reach is the keeper's concern."""
    with suppress(OSError), sockets.dial(place, place.head, sockets.CONTROLLER) as sock:
        Connection(sock).send(message)


def ask_controller(place: Place, question: Question) -> None:
    """Returns when the controller knows."""
    with suppress(OSError), sockets.dial(place, place.head, sockets.CONTROLLER) as sock:
        (controller := Connection(sock)).send(question)
        next(iter(controller), None)


def report_unseen_use(place: Place, service: str) -> None:
    """By a replica or a task's subprocess, as its token says."""
    if (place.scratch, service) not in _reported:
        holder = tokens.holder_of(addresses.read(place.scratch).secret, os.environ.get(tokens.VARIABLE, ""))
        ask_controller(place, Used(0, SOME_FUNCTION if holder is None else holder, service))
        _reported.add((place.scratch, service))
