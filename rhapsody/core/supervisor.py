"""Gives every service its placement, readiness, restarts, scaling and drain."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count

from rhapsody.core.broadcasts import Broadcasts
from rhapsody.core.capacity import Capacity, describe
from rhapsody.core.ledger import Ledger
from rhapsody.messages.allocation import Placement, Slot
from rhapsody.messages.base import Message
from rhapsody.messages.control import (
    Broadcast,
    CountReplicas,
    Reply,
    Scale,
    ServiceQuestion,
    StartService,
    StopService,
)
from rhapsody.messages.records import ServiceStatus
from rhapsody.messages.services import (
    Applied,
    Apply,
    ReplicaGone,
    ReplicaLoaded,
    Routes,
    ServiceFailed,
    ServicePlan,
    StartReplica,
    StopReplica,
)
from rhapsody.messages.values import Failure


@dataclass(slots=True)
class Replica:
    id: int
    service: "ServiceState"
    slot: Slot
    loaded: bool = False
    catching_up: set[int] = field(default_factory=set)
    """The broadcasts that it must have before it serves."""
    stopping: bool = False

    @property
    def ready(self) -> bool:
        return self.loaded and not self.catching_up and not self.stopping


@dataclass(slots=True)
class ServiceState:
    plan: ServicePlan
    generation: int
    wanted: int
    restarts_left: int
    replicas: dict[int, Replica] = field(default_factory=dict)
    broadcasts: Broadcasts = field(default_factory=Broadcasts)
    unplaced_since: float | None = None
    """Since when it has had no replica at all."""
    closed: Failure | None = None
    failed: bool = False
    stop_tickets: list[int] = field(default_factory=list)

    @property
    def kept(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if not replica.stopping]

    @property
    def ready(self) -> dict[int, str]:
        return {replica.id: replica.slot.node for replica in self.replicas.values() if replica.ready}

    def status(self) -> ServiceStatus:
        if self.closed:
            cause = self.closed.message if self.failed else ""
            return ServiceStatus("failed" if self.failed else "stopped", 0, 0, cause)
        return ServiceStatus("ready" if self.ready else "starting", len(self.ready), self.wanted)


class Supervisor:
    def __init__(self, ledger: Ledger) -> None:
        self.services: dict[str, ServiceState] = {}
        self.replicas: dict[int, Replica] = {}
        self.missing: list[tuple[ServiceState, Placement]] = []
        """A replica each that waits for tasks to end, and where."""
        self.changed = False
        """What services keep has changed since the last `replan`."""
        self._ledger = ledger
        self._ids = count(1)
        self._generations = count(1)

    def on_start(self, question: StartService, now: float) -> Iterator[Message]:
        plan = question.plan
        if plan.name in self.services and not self.services[plan.name].closed:
            refusal: Failure | None = Failure("unfit", "is running already. Stop it, or use another name")
        else:
            refusal = self._refusal(plan, plan.replicas)
        if refusal:
            yield Reply(question.ticket, failure=refusal)
            return
        service = ServiceState(plan, next(self._generations), plan.replicas, plan.restarts)
        self.services[plan.name] = service
        self.changed = True
        yield self._routes(service)
        yield Reply(question.ticket, service.generation)

    def on_question(self, question: ServiceQuestion, now: float) -> Iterator[Message]:
        service = self.services.get(question.service)
        if service and question.generation not in (0, service.generation):
            service, absent = None, Failure("unavailable", "was stopped")
        else:
            absent = Failure("unavailable", "does not exist")
        if isinstance(question, CountReplicas):
            yield Reply(question.ticket, len(service.ready) if service else 0)
        elif isinstance(question, StopService):
            yield from self._stop(service, question.ticket) if service else [Reply(question.ticket)]
        elif service is None or service.closed:
            yield Reply(question.ticket, failure=service.closed if service else absent)
        elif isinstance(question, Scale):
            yield from self._scale(service, question)
        elif isinstance(question, Broadcast):
            service.broadcasts.add(question)
            yield from (self._apply(replica, question) for replica in service.kept if replica.loaded)

    def on_loaded(self, event: ReplicaLoaded, now: float) -> Iterator[Message]:
        replica = self.replicas.get(event.replica)
        if replica and not replica.stopping:
            replica.loaded = True
            for broadcast in replica.service.broadcasts.for_new_replica():
                replica.catching_up.add(broadcast.ticket)
                yield self._apply(replica, broadcast)
            yield from self._announce(replica.service)

    def on_applied(self, event: Applied, now: float) -> Iterator[Message]:
        replica = self.replicas.get(event.replica)
        if replica is None or replica.stopping:
            return
        service = replica.service
        if event.failure and service.broadcasts.is_replayed(event.broadcast):
            # It would answer with other weights than its peers.
            yield from self._retire(replica)
            message = f"could not repeat a broadcast, which {event.failure.message}"
            yield from self._spend_restart(service, Failure("raised", message, event.failure.detail))
        service.broadcasts.record(event)
        replica.catching_up.discard(event.broadcast)
        yield from self._announce(service)

    def on_gone(self, event: ReplicaGone, now: float) -> Iterator[Message]:
        """A replica that missed its start-up deadline is not restarted, since it would idle as long again."""
        if replica := self.replicas.get(event.replica):
            self._remove(replica)
            if event.failure.reason == "timeout" and not replica.stopping:
                yield from self._shrink(replica.service, event.failure, f"a replica {event.failure.message}")
            elif not replica.stopping:
                yield from self._spend_restart(replica.service, event.failure)
            yield from self._announce(replica.service)

    def on_node_lost(self, node: str) -> Iterator[Message]:
        """A lost node is not the service's fault, so it costs no restart."""
        self.changed = True
        for replica in [replica for replica in self.replicas.values() if replica.slot.node == node]:
            self._remove(replica)
            yield from self._announce(replica.service)

    def on_tick(self, now: float) -> Iterator[Message]:
        """The tasks in a replica's way may be the very ones that wait for its answers, so this wait ends too."""
        for service in self.services.values():
            if service.closed or service.kept:
                service.unplaced_since = None
            elif service.unplaced_since is None:
                service.unplaced_since = now
            elif now - service.unplaced_since > service.plan.start_timeout:
                cause = (
                    f"running tasks kept it from {describe(service.plan.shape)} for its start_timeout of "
                    f"{service.plan.start_timeout:g} s. Start it before them, or raise start_timeout"
                )
                yield from self._fail(service, cause, "")

    def close_all(self) -> Iterator[Message]:
        for service in self.services.values():
            yield from self._close(service, Failure("unavailable", "ended with the run"))

    def place_replicas(self) -> Iterator[Message]:
        """Replicas go ahead of tasks: one that does not fit yet reserves its place."""
        for service, planned in self.missing:
            shape = service.plan.shape
            if placement := self._ledger.place(shape):
                replica = Replica(next(self._ids), service, self._ledger.grant(shape, placement)[0])
                self.replicas[replica.id] = service.replicas[replica.id] = replica
                self.changed = True
                yield StartReplica(replica.id, replica.slot, service.plan)
            else:
                self._ledger.reserve(shape, planned)

    def replan(self) -> tuple[Capacity, list[Message]]:
        """Works out what is left for tasks, and gives up the replicas that no longer fit."""
        commands: list[Message] = []
        while True:
            self.changed = False
            capacity, self.missing, unfit = self._plan()
            if unfit is None:
                return capacity, commands
            refusal = capacity.refusal(unfit.plan.shape)
            assert refusal
            commands += self._shrink(unfit, refusal, f"a replica {refusal.message}")

    def _plan(self) -> tuple[Capacity, list[tuple[ServiceState, Placement]], ServiceState | None]:
        capacity = Capacity(account.info for account in self._ledger.accounts.values())
        for replica in self.replicas.values():
            if not replica.stopping:
                capacity.keep(replica.service.plan.name, replica.service.plan.shape, replica.slot)
        missing = []
        for service in self.services.values():
            for _ in range(service.wanted - len(service.kept)):
                placement = capacity.keep(service.plan.name, service.plan.shape, None)
                if placement is None:
                    return capacity, [], service
                missing.append((service, placement))
        return capacity, missing, None

    def _refusal(self, plan: ServicePlan, more: int) -> Failure | None:
        capacity, _, _ = self._plan()
        if more > 0 and (refusal := capacity.refusal(plan.shape)):
            return refusal
        for fitting in range(more):
            if not capacity.keep(plan.name, plan.shape, None):
                each = describe(plan.shape)
                return Failure("unfit", f"asks for {more} new replicas of {each}, but there is room for {fitting}")
        return None

    def _scale(self, service: ServiceState, question: Scale) -> Iterator[Message]:
        refusal = self._refusal(service.plan, question.replicas - service.wanted)
        if not refusal:
            service.wanted = question.replicas
            self.changed = True
            for replica in sorted(service.kept, key=lambda replica: not replica.ready)[service.wanted :]:
                yield from self._retire(replica)
            yield from self._announce(service)
        yield Reply(question.ticket, failure=refusal)

    def _stop(self, service: ServiceState, ticket: int) -> Iterator[Message]:
        service.stop_tickets.append(ticket)
        yield from self._close(service, Failure("unavailable", "was stopped"))

    def _spend_restart(self, service: ServiceState, failure: Failure) -> Iterator[Message]:
        if service.restarts_left:
            service.restarts_left -= 1
        else:
            cause = f"a replica {failure.message}, and no restart is left (restarts={service.plan.restarts})"
            yield from self._shrink(service, failure, cause)

    def _shrink(self, service: ServiceState, failure: Failure, cause: str) -> Iterator[Message]:
        """The service goes on with a replica less, and fails with its last."""
        service.wanted -= 1
        self.changed = True
        if not service.wanted:
            yield from self._fail(service, cause, failure.detail)

    def _fail(self, service: ServiceState, cause: str, detail: str) -> Iterator[Message]:
        failure = Failure("unavailable", f"has failed: {cause}", detail)
        service.failed = True
        yield ServiceFailed(service.plan.name, failure)
        yield from self._close(service, failure)

    def _close(self, service: ServiceState, failure: Failure) -> Iterator[Message]:
        service.closed = service.closed or failure
        service.wanted = 0
        self.changed = True
        for replica in service.kept:
            yield from self._retire(replica)
        yield from service.broadcasts.abandon(service.closed)
        yield from self._announce(service)

    def _retire(self, replica: Replica) -> Iterator[Message]:
        replica.stopping = self.changed = True
        yield StopReplica(replica.slot.node, replica.id)

    def _remove(self, replica: Replica) -> None:
        del self.replicas[replica.id], replica.service.replicas[replica.id]
        self._ledger.release(replica.service.plan.shape, (replica.slot,))
        self.changed = True

    def _announce(self, service: ServiceState) -> Iterator[Message]:
        """Tells the gateways, and those who wait, what has become of the service."""
        if self.services[service.plan.name] is service:
            yield self._routes(service)
        yield from service.broadcasts.answer([replica.id for replica in service.kept])
        while service.stop_tickets and not service.replicas:
            yield Reply(service.stop_tickets.pop())

    @staticmethod
    def _routes(service: ServiceState) -> Routes:
        plan = service.plan
        return Routes(plan.name, service.generation, plan.max_batch, service.ready, service.closed)

    @staticmethod
    def _apply(replica: Replica, broadcast: Broadcast) -> Apply:
        return Apply(replica.slot.node, replica.id, broadcast.ticket, broadcast.method, broadcast.arguments)
