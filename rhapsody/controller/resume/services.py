"""What each service is, as far as its answers go: its code, its arguments, their files and the broadcasts so far."""

from collections.abc import Iterable

from rhapsody.client.digest import hash_bytes
from rhapsody.messages import control
from rhapsody.messages.services import ServicePlan
from rhapsody.messages.store import STORE

View = dict[str, bytes]
"""By name, the plan's content followed by a hash of the broadcasts. A view is never changed."""


class Services:
    def __init__(self) -> None:
        self.now: View = {}
        self.used_unseen: set[str] = set()
        """Whoever uses any service may be using these through it."""
        self._starting: dict[int, ServicePlan] = {}
        self._contents: dict[str, bytes] = {}

    def on_start(self, question: control.StartService) -> None:
        self._starting[question.ticket] = question.plan

    def on_reply(self, reply: control.Reply) -> bool:
        """Whether it says that a service has started."""
        plan = self._starting.pop(reply.ticket, None)
        if plan is None or reply.failure:
            return False
        self._contents[plan.name] = plan.content
        self.now = self.now | {plan.name: plan.content}
        return True

    def on_broadcast(self, question: control.Broadcast) -> None:
        if before := self.now.get(name := question.service):
            self.now = self.now | {name: self._contents[name] + hash_bytes(before + question.content)}

    def as_in(self, view: View, used: Iterable[str]) -> View:
        """Empty for one that was not there, or whose name has gone to another since."""
        return {
            name: view[name] if name in view and view[name].startswith(self._contents[name]) else b""
            for name in {*used, *self.used_unseen}
        }

    def complaint(self, then: View) -> str:
        for name, was in then.items():
            if name == STORE:
                return "it may have used the store, which ends with its run"
            if not was or name not in self.now:
                return f"it used the service {name!r}, which was not started before its submit"
            if not was.startswith(self._contents[name]):
                return f"the service {name!r} has other code, arguments or files"
            if was != self.now[name]:
                return f"the service {name!r} has had other broadcasts"
        return ""
