"""Calls to a model: in batches, over `wire`."""

from collections import deque
from dataclasses import dataclass, field

from rhapsody.messages.allocation import Place
from rhapsody.messages.services import Batch, BatchDone, Routes
from rhapsody.serving.gateway.calls import Call, FairQueue, answer
from rhapsody.serving.gateway.dispatcher import Dispatcher, Tell
from rhapsody.wire import sockets
from rhapsody.wire.channel import Channel

QUICK_SECONDS = 0.25
"""A replica whose batches take less gets a second one to hide the trip. A slower one would only hold calls up."""
MOST_BATCH_BYTES = 64 << 20


@dataclass(slots=True)
class _Replica:
    id: int
    channel: Channel
    batches: deque[list[Call]] = field(default_factory=deque)
    ours: int = 0
    others: int = 0
    depth: int = 1
    """How many batches it may have."""
    reached: bool = False
    """It has greeted us, so it was alive when we dialled."""


class ModelDispatcher(Dispatcher):
    def __init__(self, place: Place, routes: Routes, tell: Tell) -> None:
        self._replicas: dict[int, _Replica] = {}
        super().__init__(place, routes, tell)

    @property
    def running(self) -> int:
        return sum(replica.ours for replica in self._replicas.values())

    def update(self, routes: Routes) -> None:
        super().update(routes)
        for replica in list(self._replicas.values()):
            self._hang_up_if_done(replica)

    def _in_hand(self, replica: int) -> int:
        known = self._replicas.get(replica)
        return known.ours + known.others if known else 0

    def _spread(self, queue: FairQueue) -> None:
        most = self.routes.max_batch
        while queue:
            idle, busy = self._loads()
            loads = idle or (busy if len(queue) >= most else None)
            if not loads:
                return
            size = min(most, -(len(queue) // -len(idle))) if idle else most
            self._send(self.routing.choose(loads, b"", len(queue) - size), queue, size)

    def _feed(self, replica: int, queue: FairQueue) -> None:
        most = self.routes.max_batch
        while queue:
            known = self._replicas.get(replica)
            if known and len(known.batches) >= (known.depth if len(queue) >= most else 1):
                return
            self._send(replica, queue, most)

    def _loads(self) -> tuple[dict[int, int], dict[int, int]]:
        """Of the replicas that have none of our calls, and of those that may have another batch."""
        idle, busy = {}, {}
        for replica_id in self._usable:
            replica = self._replicas.get(replica_id)
            if replica is None or not replica.batches:
                idle[replica_id] = replica.others if replica else 0
            elif len(replica.batches) < replica.depth:
                busy[replica_id] = replica.ours + replica.others
        return idle, busy

    def _send(self, replica_id: int, queue: FairQueue, most: int) -> None:
        """A call that outlived a replica goes alone, in case it is what killed it."""
        batch = [queue.pop()]
        size = len(batch[0].input)
        for _ in range(0 if batch[0].deaths else min(most - 1, len(queue))):
            call = queue.pop()
            if call.deaths or size >= MOST_BATCH_BYTES:
                queue.put_back(call)
                break
            batch.append(call)
            size += len(call.input)
        replica = self._connect(replica_id)
        replica.batches.append(batch)
        replica.ours += len(batch)
        replica.channel.send(Batch([call.input for call in batch]))

    def _connect(self, replica_id: int) -> _Replica:
        if replica_id not in self._replicas:
            sock = sockets.dial(self._place, self.routes.replicas[replica_id], sockets.replica_socket(replica_id))
            channel = Channel(sock, lambda _, done: self._on_done(replica, done), lambda _: self._on_gone(replica))
            replica = self._replicas[replica_id] = _Replica(replica_id, channel)
        return self._replicas[replica_id]

    def _on_done(self, replica: _Replica, messages: list[BatchDone]) -> None:
        if not replica.reached:
            replica.reached = True
            del messages[0]
        if not messages:
            return
        finished = [replica.batches.popleft() for _ in messages]
        replica.ours -= sum(map(len, finished))
        replica.others, self._blamed_in_a_row = messages[-1].others, 0
        replica.depth = 2 if messages[-1].seconds < QUICK_SECONDS else 1
        self._hang_up_if_done(replica)
        self.dispatch()
        for batch, done in zip(finished, messages, strict=True):
            answer(batch, done.outputs)
            self._count_answered(batch)

    def _on_gone(self, replica: _Replica) -> None:
        del self._replicas[replica.id]
        # Only the first batch can have reached the model.
        for position, batch in reversed(list(enumerate(replica.batches))):
            for call in reversed(batch):
                self._try_again(call, position == 0 and replica.reached)
        self._rest(replica.id)

    def _hang_up_if_done(self, replica: _Replica) -> None:
        """A replica that is draining ends when all gateways have hung up."""
        if replica.id not in self.routes.replicas and not replica.batches:
            replica.channel.close()
            del self._replicas[replica.id]
