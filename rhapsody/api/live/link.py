"""The server's link to the controller."""

import time
from collections.abc import Iterable

from rhapsody.api.problems import run_has_ended
from rhapsody.api.view.reader import Reader
from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.control import Judged, Question, Reply, TakeGlance, Written
from rhapsody.messages.records import Glance
from rhapsody.wire import sockets
from rhapsody.wire.asker import Asker


class ControllerLink:
    def __init__(self, place: Place, reader: Reader) -> None:
        self._asker = Asker(place, place.head, sockets.CONTROLLER, self._on_message)
        self._reader = reader
        self._glance: Glance | None = None
        self._looked = 0.0
        self.send = self._asker.send

    async def ask(self, question: Question, ahead: Iterable[Message] = ()) -> Reply:
        reply: Reply | None = await self._asker.ask(question, ahead)
        if reply is None:
            raise run_has_ended()
        return reply

    async def record(self, messages: Iterable[Message]) -> None:
        """Returns when they are in the journal, and the index has them."""
        await self.ask(Judged(0), messages)
        await self._reader.catch_up()

    async def glance(self, most_age: float = 0.0) -> Glance | None:
        """None once the run has ended."""
        if time.monotonic() - self._looked >= most_age:
            self._looked = time.monotonic()
            if await self._asker.ask(TakeGlance(0)) is None:
                self._glance = None
        return self._glance

    def _on_message(self, message: Message) -> None:
        if type(message) is Written:
            self._reader.read_some()
        elif type(message) is Glance:
            self._glance = message
