"""The replicas beyond those that a service keeps: how many it wants, where they go, and when they yield."""

from collections.abc import Collection, Iterator
from math import inf
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rhapsody.core.capacity import Capacity, takes_something
from rhapsody.core.ledger import Demand, Ledger
from rhapsody.core.pools import Pools
from rhapsody.core.queues import Queues
from rhapsody.core.services import Replica, ServiceState
from rhapsody.core.supervisor import Supervisor
from rhapsody.messages.allocation import Grant, Shape
from rhapsody.messages.base import Message
from rhapsody.messages.plugins import ScalingPolicy, ServiceView
from rhapsody.messages.services import Load

if TYPE_CHECKING:
    from rhapsody.core.power.allowance import Allowance

_LEAST_ABSENCE_SECONDS = 2.0
"""Of a replica that has yielded. One that is slow to start stays away as long as that takes."""
MOST_TASKS_WEIGHED = 64

Rival = tuple[Demand, float, int]
"""What it asks for, its priority, and how many like it wait."""


class Extras:
    def __init__(
        self, ledger: Ledger, supervisor: Supervisor, ready: Queues, pools: Pools, policy: ScalingPolicy | None
    ) -> None:
        self.wanting: list[ServiceState] = []
        """The services that have fewer replicas than their target, by priority."""
        self.policy = policy
        self.allowance: Allowance | None = None
        self._ledger, self._supervisor, self._ready, self._pools = ledger, supervisor, ready, pools
        self._places: dict[int, Grant | None] = {}
        """By generation, where a service's next replica would fit if no task ran."""
        self._waited: Collection[object] = ()

    @property
    def all(self) -> list[Replica]:
        return [replica for service in self._supervisor.services.values() for replica in service.extras]

    def on_load(self, load: Load, now: float) -> tuple[()]:
        service = self._supervisor.services.get(load.service)
        if service and service.generation == load.generation:
            service.loads[load.node] = load
        return ()

    def on_tick(self, now: float) -> Iterator[Message]:
        for service in self._supervisor.services.values():
            if self.policy and service.most > service.wanted:
                view = _view(service, self._pools.backlog(service), now)
                target = min(max(self.policy.replicas(view), service.wanted), service.most)
                self._supervisor.changed |= target != service.target
                service.target = target
            extras = service.extras
            if service.plan.is_pool:
                extras.sort(key=lambda replica: not self._pools.leases(replica))
            for replica in extras[service.target - service.wanted :]:
                yield from self._supervisor.dismiss(replica)

    def replan(self) -> None:
        wanting = (service for service in self._supervisor.services.values() if service.lacking)
        self.wanting, self._places = sorted(wanting, key=lambda service: -service.plan.priority), {}

    def grow(self, now: float) -> Iterator[Message]:
        """Behind the ready tasks of at least the service's priority."""
        for service in self.unopposed(now):
            while (
                service.lacking
                and self._has_power(service)
                and (placement := self._ledger.place(service.plan.shape, borrow=True))
            ):
                yield self._supervisor.launch(service, placement, now, extra=True)

    def claim_places(self, now: float, excluding: Collection[str]) -> None:
        """Ahead of the others."""
        for service in self.unopposed(now):
            if grant := self._place_of_next(service):
                self._supervisor.claim(service, grant, excluding)

    def make_way(self, capacity: Capacity, now: float) -> Iterator[Message]:
        """At a tick, for what waited at the last one too. What a replica would give up is tried out in the ledger."""
        extras = [replica for replica in self.all if takes_something(replica.shape)]
        waited, self._waited = self._waited, set(self._ready.lanes) if extras else ()
        if not extras:
            return
        rivals: list[Rival] = [((service.plan.shape,), inf, 1) for service, _ in self._supervisor.missing]
        lanes = sorted((lane for lane in self._ready.firsts() if lane.key in waited), key=lambda lane: lane.order or ())
        rivals += [(lane.shapes, lane.priority, len(lane.tasks)) for lane in lanes]
        self._ledger.drop_claims()
        for replica in self._in_the_way(rivals, extras, capacity) if rivals else ():
            yield from self.send_away(replica, now)

    def send_away(self, replica: Replica, now: float) -> Iterator[Message]:
        service = replica.service
        service.grows_from = now + max(_LEAST_ABSENCE_SECONDS, service.start_seconds)
        yield from self._supervisor.dismiss(replica)

    def may_make_room(self) -> bool:
        """A pool's replica stays for as long as it has tasks, and may get company."""
        highest = max((lane.priority for lane in self._ready.firsts()), default=-inf)
        for replica in self.all:
            plan = replica.service.plan
            if not plan.is_pool or (plan.priority <= highest and not self._pools.leases(replica)):
                return True
        return any(
            len(service.live) < service.most
            and self._pools.backlog(service)[1]
            and self._ledger.place(service.plan.shape, borrow=True)
            and self._has_power(service)
            and not self._is_opposed(service)
            for service in self._supervisor.services.values()
        )

    def _in_the_way(self, rivals: list[Rival], extras: list[Replica], capacity: Capacity) -> list[Replica]:
        ledger, yielding = self._ledger, list[Replica]()
        leaving = [replica for replica in self._supervisor.replicas.values() if replica.stopping]
        granted: list[tuple[Shape, Grant]] = []
        self._release(leaving)
        for demand, priority, tasks in rivals:
            for _ in range(min(tasks, MOST_TASKS_WEIGHED)):
                staying = [replica for replica in extras if replica not in yielding]
                lesser = [replica for replica in staying if replica.service.plan.priority <= priority]
                if not lesser:
                    break
                lesser.sort(key=lambda replica: -replica.service.plan.priority)
                yielding += self._release_enough(demand, lesser)
                if placements := ledger.place_all(demand, borrow=True):
                    granted += zip(demand, ledger.grant_all(demand, placements, borrow=True), strict=True)
                    continue
                # It waits for tasks too. Those that it could never run beside go now, so that it can reserve.
                while priority < inf and lesser and not capacity.fits_beside(demand, _holdings(lesser)):
                    yielding.append(lesser.pop())
                    self._release(yielding[-1:])
                break
        ledger.release_all(granted)
        ledger.take_all(_holdings([*leaving, *yielding]))
        return yielding

    def _release_enough(self, demand: Demand, replicas: list[Replica]) -> list[Replica]:
        """As few as make room for the demand at once, from the end of the list. None if all would not."""
        ledger = self._ledger
        if ledger.place_all(demand, borrow=True):
            return []
        self._release(replicas)
        helps, released = ledger.place_all(demand, borrow=True), []
        for replica in replicas:
            ledger.take(replica.shape, replica.grant)
            if helps and not ledger.place_all(demand, borrow=True):
                self._release([replica])
                released.append(replica)
        return released

    def _release(self, replicas: list[Replica]) -> None:
        self._ledger.release_all(_holdings(replicas))

    def unopposed(self, now: float) -> Iterator[ServiceState]:
        for service in () if self._supervisor.missing else self.wanting:
            if now >= service.grows_from and not self._is_opposed(service) and self._has_power(service):
                yield service

    def _is_opposed(self, service: ServiceState) -> bool:
        rivals = (lane for lane in self._ready.firsts() if lane.priority >= service.plan.priority)
        return any(self._contend(lane.shapes, service.plan.shape) for lane in rivals)

    def _has_power(self, service: ServiceState) -> bool:
        return self.allowance is None or self.allowance.allows_replica(service)

    def _contend(self, demand: Demand, shape: Shape) -> bool:
        """Not if the tasks lack only what the replica does not take, as a GPU."""
        if not takes_something(shape):
            return False
        ledger = self._ledger
        untaken = {field: 0 for field in ("cores", "gpu_units", "memory") if not getattr(shape, field)}
        both = (shape, *(replace(theirs, **untaken) for theirs in demand))
        return bool(ledger.place_all(demand, borrow=True)) or not ledger.place_all(both, borrow=True)

    def _place_of_next(self, service: ServiceState) -> Grant | None:
        if service.generation not in self._places:
            capacity = Capacity((account.info for account in self._ledger.accounts.values()), self._ledger.closed)
            for replica in self._supervisor.replicas.values():
                if not replica.stopping:
                    capacity.keep("", replica.shape, replica.grant)
            self._places[service.generation] = capacity.keep("", service.plan.shape, None)
        return self._places[service.generation]


def _holdings(replicas: list[Replica]) -> list[tuple[Shape, Grant]]:
    return [(replica.shape, replica.grant) for replica in replicas]


def _view(service: ServiceState, routed: tuple[int, int], now: float) -> ServiceView:
    loads, ready = service.loads.values(), len(service.ready)
    running = sum(load.running for load in loads)
    inside = min(sum(load.queued_inside for load in loads), running)
    return ServiceView(
        name=service.plan.name,
        generation=service.generation,
        now=now,
        least=service.wanted,
        most=service.most,
        target=service.target,
        ready=ready,
        starting=len(service.live) - ready,
        running=running - inside + routed[0],
        queued=sum(load.queued for load in loads) + inside + routed[1],
        start_seconds=service.start_seconds,
    )
