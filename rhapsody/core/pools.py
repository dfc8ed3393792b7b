"""Tasks that are routed to a pool. They share what its replicas hold, so neither ledger nor policy sees them."""

from collections.abc import Iterator

from rhapsody.core.capacity import describe
from rhapsody.core.leases import Lease, Leases
from rhapsody.core.services import Replica, ServiceState
from rhapsody.core.supervisor import Supervisor
from rhapsody.core.tasks import Tasks
from rhapsody.messages.allocation import Shape
from rhapsody.messages.tasks import Run
from rhapsody.messages.values import Failure


class Pools:
    def __init__(self, supervisor: Supervisor, tasks: Tasks, leases: Leases) -> None:
        self._supervisor, self._tasks, self._leases = supervisor, tasks, leases

    def refusal(self, name: str, shape: Shape) -> Failure | None:
        pool = self._supervisor.services.get(name)
        if pool is None:
            return Failure("unfit", f"has runtime={name!r}, which is neither a runtime nor a pool that was started")
        if not pool.plan.is_pool:
            return Failure("unfit", f"has runtime={name!r}, which is a model service and not a pool")
        if pool.closed:
            return Failure("unavailable", f"cannot run: its pool {name!r} {pool.closed.message}", pool.closed.detail)
        if shape.ranks or _room(pool, [shape]) < 0:
            asked, has = describe(shape), describe(pool.plan.shape)
            return Failure("unfit", f"asks for {asked}, but a replica of pool {name!r} has {has}.")
        return None

    def schedule(self, now: float) -> Iterator[Run]:
        """In order and with no backfill, to the replica that has most room."""
        for name, queues in self._tasks.ready_in_pools.items():
            while queues.lanes:
                self._tasks.measure_chains()
                lane = min(queues.firsts(), key=lambda lane: lane.order or ())
                pool = self._supervisor.services[name]
                rooms = {
                    replica.id: _room(pool, [*lane.shapes, *(lease.template.shape for lease in self.leases(replica))])
                    for replica in pool.replicas.values()
                    if replica.ready
                }
                best = max(rooms, key=rooms.__getitem__, default=None)
                if best is None or rooms[best] < 0:
                    break
                (task,) = queues.take(lane, 1)
                yield self._leases.send(self._leases.open(task, pool.replicas[best].grant, now, best), [task])

    def awaits_a_replica(self) -> bool:
        """One is starting or stopping, which will make room for tasks. Not so one that must first finish its own."""
        return not all(replica.ready or self.leases(replica) for replica in self._supervisor.replicas.values())

    def backlog(self, service: ServiceState) -> tuple[int, int]:
        """How many tasks run in the pool, and how many wait for room there."""
        if not service.plan.is_pool:
            return 0, 0
        queues = self._tasks.ready_in_pools.get(service.plan.name)
        running = sum(len(self.leases(replica)) for replica in service.live)
        return running, sum(len(lane.tasks) for lane in queues.lanes.values()) if queues else 0

    def leases(self, replica: Replica) -> list[Lease]:
        return [lease for lease in self._leases.by_node[replica.node].values() if lease.replica == replica.id]


def _room(pool: ServiceState, shapes: list[Shape]) -> int:
    """The cores that a replica has left with tasks of these shapes, or a negative number if they do not fit."""
    has = pool.plan.shape
    if sum(shape.gpu_units for shape in shapes) > has.gpu_units or sum(shape.memory for shape in shapes) > has.memory:
        return -1
    return max(has.cores, 1) - sum(shape.cores for shape in shapes)
