"""Services and their replicas, and where the missing ones will fit."""

from collections.abc import Collection
from dataclasses import dataclass, field

from rhapsody.core.broadcasts import Broadcasts
from rhapsody.core.capacity import Capacity
from rhapsody.core.ledger import Ledger
from rhapsody.messages.allocation import Grant, Shape
from rhapsody.messages.records import ServiceStatus
from rhapsody.messages.services import Load, Routes, ServicePlan
from rhapsody.messages.values import Failure


@dataclass(slots=True)
class Replica:
    id: int
    service: "ServiceState"
    grant: Grant
    began: float = 0.0
    extra: bool = False
    """It is beyond what the service keeps, and may have to yield to tasks."""
    door: str = ""
    loaded: bool = False
    catching_up: set[int] = field(default_factory=set)
    """The broadcasts that it must have before it serves."""
    stopping: bool = False

    @property
    def node(self) -> str:
        return self.grant[0].node

    @property
    def shape(self) -> Shape:
        return self.service.plan.shape

    @property
    def ready(self) -> bool:
        return self.loaded and not self.catching_up and not self.stopping


@dataclass(slots=True)
class ServiceState:
    plan: ServicePlan
    generation: int
    wanted: int
    """How many replicas it keeps."""
    restarts_left: int
    most: int = 0
    target: int = 0
    """From `wanted` to `most`, as the policy has decided."""
    loads: dict[str, Load] = field(default_factory=dict)
    start_seconds: float = 0.0
    grows_from: float = 0.0
    """The time before which it gets no extra replica."""
    replicas: dict[int, Replica] = field(default_factory=dict)
    broadcasts: Broadcasts = field(default_factory=Broadcasts)
    unplaced_since: float | None = None
    """Since when it has had no replica at all."""
    closed: Failure | None = None
    failed: bool = False
    stop_tickets: list[int] = field(default_factory=list)

    @property
    def live(self) -> list[Replica]:
        return [replica for replica in self.replicas.values() if not replica.stopping]

    @property
    def kept(self) -> list[Replica]:
        return [replica for replica in self.live if not replica.extra]

    @property
    def extras(self) -> list[Replica]:
        """Those that are of least use come last."""
        return sorted((replica for replica in self.live if replica.extra), key=lambda replica: not replica.ready)

    @property
    def lacking(self) -> int:
        """How many more extra replicas it wants."""
        return max(self.target - self.wanted - len(self.extras), 0)

    @property
    def ready(self) -> dict[int, str]:
        return {replica.id: replica.node for replica in self.replicas.values() if replica.ready}

    def resize(self, wanted: int, most: int) -> None:
        self.wanted, self.most = wanted, most
        self.target = min(max(self.target, wanted), most)

    def routes(self) -> Routes:
        plan = self.plan
        doors = {replica.id: replica.door for replica in self.replicas.values() if replica.door}
        settings = plan.routing, plan.max_queue, self.wanted, self.most
        return Routes(
            plan.name, self.generation, plan.max_batch, self.ready, self.closed, plan.server, doors, *settings
        )

    def status(self) -> ServiceStatus:
        if self.closed:
            cause = self.closed.message if self.failed else ""
            return ServiceStatus("failed" if self.failed else "stopped", 0, 0, cause)
        return ServiceStatus("ready" if self.ready else "starting", len(self.ready), self.target)


class Layout:
    """The replicas that services keep: those that run, and the missing ones where they would fit if no task ran."""

    def __init__(self, ledger: Ledger, services: Collection[ServiceState]) -> None:
        self.capacity = Capacity((account.info for account in ledger.accounts.values()), ledger.closed)
        self.missing: list[tuple[ServiceState, Grant]] = []
        self.unfit: ServiceState | None = None
        """The first service with a replica that fits nowhere. The layout ends there."""
        for service in services:
            for replica in service.kept:
                self.capacity.keep(service.plan.name, service.plan.shape, replica.grant)
        for service in services:
            for _ in range(service.wanted - len(service.kept)):
                grant = self.capacity.keep(service.plan.name, service.plan.shape, None)
                if grant is None:
                    self.unfit = service
                    return
                self.missing.append((service, grant))
