"""The script, the API's server, and the tasks and daemons that ask something: which of them gets what."""

from itertools import count

from rhapsody.controller.parents import Parents
from rhapsody.controller.posts import Posts
from rhapsody.messages import control, services, tasks
from rhapsody.messages.base import Message
from rhapsody.wire.channel import Channel


class Clients:
    def __init__(self, script: Channel) -> None:
        self.script = script
        self.parents = Parents()
        self.posts = Posts()
        self._askers: dict[int, tuple[Channel, int]] = {}
        self._tickets = count(1)

    def on_question(self, channel: Channel, question: control.Question) -> None:
        """Gives it a ticket that no other client's question has."""
        ticket = next(self._tickets)
        self._askers[ticket], question.ticket = (channel, question.ticket), ticket

    def send(self, command: Message) -> None:
        if isinstance(command, control.Reply):
            channel, command.ticket = self._askers.pop(command.ticket)
            channel.send(command)
        elif isinstance(command, tasks.Settled):
            if outcomes := self.posts.deliver(self.parents.deliver(command.outcomes)):
                self.script.send(tasks.Settled(outcomes))
        elif isinstance(command, tasks.Replays):
            task = command.outcomes[0].task if command.outcomes else next(iter(command.reasons))
            if owner := self.script if task < tasks.FIRST_CHILD else self.parents.owner_of(task):
                owner.send(command)
        elif isinstance(command, services.ServiceFailed | control.Notice):
            self.script.send(command)
