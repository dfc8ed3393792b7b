"""What the journal is told of services: their sizes, their replicas' places, and their calls."""

import time
from collections import defaultdict
from collections.abc import Callable, Container, Mapping

from rhapsody.core.services import Replica
from rhapsody.messages.allocation import ranks_by_node
from rhapsody.messages.records import Placed, Record, ServiceSized, Traffic, TrafficSeen
from rhapsody.messages.services import Routes, ServicePlan


class ServiceRecords:
    def __init__(self, append: Callable[[Record], object]) -> None:
        self._append = append
        self._sizes: dict[str, tuple[int, int]] = {}
        self._placed: set[int] = set()
        self._open: defaultdict[str, dict[str, Traffic]] = defaultdict(dict)
        """The latest word of each node that has open calls."""
        self._unrecorded: defaultdict[str, list[Traffic]] = defaultdict(list)

    def routed(self, routes: Routes, plan: ServicePlan) -> None:
        if self._sizes.get(plan.name) != (size := (routes.least, routes.most)):
            self._sizes[plan.name] = size
            self._append(ServiceSized(time.time(), plan.name, plan.shape, *size, plan.priority, plan.is_pool))

    def placed(self, replicas: Mapping[int, Replica]) -> None:
        if replicas.keys() != self._placed:
            new = (replicas[replica] for replica in replicas.keys() - self._placed)
            began = {one.id: (one.service.plan.name, one.shape, ranks_by_node(one.grant)) for one in new}
            self._append(Placed(time.time(), began, list(self._placed - replicas.keys())))
            self._placed = set(replicas)

    def on_traffic(self, seen: TrafficSeen) -> None:
        self._open[seen.traffic.service][seen.node] = seen.traffic
        self._unrecorded[seen.traffic.service].append(seen.traffic)

    def record_traffic(self, nodes: Container[str]) -> None:
        """One record for all nodes. Those that are not among `nodes` were lost."""
        for service, by_node in self._open.items():
            still_open = {node: last for node, last in by_node.items() if node in nodes and last.queued + last.running}
            if (parts := self._unrecorded.pop(service, [])) or len(still_open) < len(by_node):
                self._open[service] = still_open
                self._append(
                    Traffic(
                        time.time(),
                        service,
                        sum(last.queued for last in still_open.values()),
                        sum(last.running for last in still_open.values()),
                        sum(part.answered for part in parts),
                        sum(part.seconds for part in parts),
                        max((part.slowest for part in parts), default=0.0),
                    )
                )
