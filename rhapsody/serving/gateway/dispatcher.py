"""One service's waiting calls, and the replicas that they go to."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import repeat
from zlib import crc32

from rhapsody import plugins
from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.plugins import RoutingPolicy
from rhapsody.messages.records import Traffic
from rhapsody.messages.services import GAVE_UP, TAKES_NO_CALLS, Blame, Routes
from rhapsody.messages.values import CANCELLED, Failure
from rhapsody.serving.gateway.calls import Call, FairQueue, answer

MOST_DEATHS = 3
"""A call that was in hand at this many deaths of replicas is taken to be their cause."""
_MOST_BLAMED_IN_A_ROW = 3
"""If replicas die of every call, the fault is the service's."""
REST_SECONDS = 0.5

Tell = Callable[[Message], None]
"""Sends to the controller."""


class Dispatcher:
    """Subclasses say when a replica has room, and how calls get to it."""

    def __init__(self, place: Place, routes: Routes, tell: Tell) -> None:
        self.routes = routes
        self.routing: RoutingPolicy = plugins.load("policies", routes.routing)()
        self._place, self._tell = place, tell
        self._blamed_in_a_row = 0
        self._shared = FairQueue()
        self._bound: defaultdict[int, FairQueue] = defaultdict(FairQueue)
        """The calls that wait for a certain replica."""
        self._resting: set[int] = set()
        """Replicas whose link broke a moment ago. The controller may be about to say why."""
        self._usable: list[int] = []
        self._answered, self._seconds, self._slowest = 0, 0.0, 0.0
        self._reroute()

    @property
    def running(self) -> int:
        raise NotImplementedError

    def queued(self, caller: Hashable = None) -> int:
        queues = self._shared, *self._bound.values()
        return sum([queue.count(caller) for queue in queues] if caller else map(len, queues))

    def take_traffic(self) -> Traffic:
        totals = self._answered, self._seconds, self._slowest
        self._answered, self._seconds, self._slowest = 0, 0.0, 0.0
        return Traffic(0.0, self.routes.service, self.queued(), self.running, *totals)

    def update(self, routes: Routes) -> None:
        self.routes = routes
        self._reroute()

    def add(self, calls: list[Call]) -> None:
        """Of one caller."""
        now = time.monotonic()
        for call in calls:
            call.since = now
        self._shared.extend(calls)
        self.dispatch()

    def withdraw(self, caller: Hashable, chosen: Callable[[Call], bool]) -> None:
        for queue in (self._shared, *self._bound.values()):
            answer(queue.remove(caller, chosen), repeat(CANCELLED))

    def dispatch(self) -> None:
        if refusal := self.routes.closed or (None if self.routes.max_batch else TAKES_NO_CALLS):
            answer(self._shared.pop_all(), repeat(refusal))
        elif not self.routing.binds_early:
            self._spread(self._shared)
        elif self._usable:
            if self._shared:
                self._bind()
            for replica, queue in self._bound.items():
                self._feed(replica, queue)

    def _in_hand(self, replica: int) -> int:
        raise NotImplementedError

    def _spread(self, queue: FairQueue) -> None:
        """Sends from the queue for as long as any replica has room."""
        raise NotImplementedError

    def _feed(self, replica: int, queue: FairQueue) -> None:
        """Sends from the queue for as long as this replica has room."""
        raise NotImplementedError

    def _count_answered(self, calls: list[Call]) -> None:
        now, arrivals = time.monotonic(), [call.since for call in calls]
        self._answered += len(calls)
        self._seconds += now * len(calls) - sum(arrivals)
        self._slowest = max(self._slowest, now - min(arrivals))

    def _bind(self) -> None:
        loads = {replica: self._in_hand(replica) + len(self._bound[replica]) for replica in self._usable}
        while self._shared:
            call = self._shared.pop()
            replica = self.routing.choose(loads, call.prompt, len(self._shared))
            loads[replica] += 1
            self._bound[replica].extend([call])

    def _reroute(self) -> None:
        """Each node has an order of its own, with its own replicas first, or all would begin with the same one."""
        here, nodes = self._place.node, self.routes.replicas
        usable = sorted(nodes.keys() - self._resting)
        turn = crc32(here.encode()) % (len(usable) or 1)
        usable = sorted(usable[turn:] + usable[:turn], key=lambda replica: nodes[replica] != here)
        if usable != self._usable:
            self._usable = usable
            while self._bound:
                for call in reversed(self._bound.popitem()[1].pop_all()):
                    self._shared.put_back(call)
        self.dispatch()

    def _rest(self, replica: int) -> None:
        if replica not in self._resting:
            self._resting.add(replica)
            asyncio.get_running_loop().call_later(REST_SECONDS, self._wake, replica)
        self._reroute()

    def _wake(self, replica: int) -> None:
        self._resting.discard(replica)
        self._reroute()

    def _try_again(self, call: Call, was_reached: bool) -> None:
        call.deaths += was_reached
        if call.deaths >= MOST_DEATHS:
            self._blamed_in_a_row += 1
            if self._blamed_in_a_row <= _MOST_BLAMED_IN_A_ROW:
                self._tell(Blame(self.routes.service, self.routes.generation, MOST_DEATHS))
            cause = f"{GAVE_UP}, since {MOST_DEATHS} replicas died or hung up while they had it. See its log"
            answer([call], [Failure("unavailable", cause)])
        elif not (call.waiter and call.waiter.done()):
            self._shared.put_back(call)
