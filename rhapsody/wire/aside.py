"""A rare word from a worker to the controller, past its agent."""

from contextlib import suppress

from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.wire import sockets
from rhapsody.wire.connection import Connection


def tell_controller(place: Place, message: Message) -> None:
    """A controller that is out of reach is the keeper's concern."""
    with suppress(OSError), sockets.dial(place, place.head, sockets.CONTROLLER) as sock:
        Connection(sock).send(message)
