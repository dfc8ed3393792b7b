"""How much work a Ray pool has, from what its head tells an autoscaler."""

import time
from collections.abc import Mapping
from contextlib import suppress
from math import ceil
from typing import Any

import ray
from ray.core.generated.autoscaler_pb2 import GetClusterResourceStateReply, NodeStatus

from rhapsody.runtimes.engines.backlog import REPORT_SECONDS, Backlog

_SERVING = (NodeStatus.RUNNING, NodeStatus.IDLE)


def report_backlog(gcs: Any, backlog: Backlog) -> None:
    """In CPUs' worth of a replica, so that a task which takes a replica's only GPU counts as all of it."""
    while True:
        time.sleep(REPORT_SECONDS)
        with suppress(ray.exceptions.RayError):  # the head's end is told elsewhere
            state = GetClusterResourceStateReply.FromString(gcs.get_cluster_resource_state()).cluster_resource_state
            nodes = [node for node in state.node_states if node.total_resources.get("CPU") and node.status in _SERVING]
            if not nodes:
                continue
            offer = nodes[0].total_resources
            used = (
                {name: total - node.available_resources.get(name, 0) for name, total in node.total_resources.items()}
                for node in nodes
            )
            queued = sum(
                each.count * _size(each.request.resources_bundle, offer) for each in state.pending_resource_requests
            )
            for group in state.pending_gang_resource_requests:
                queued += sum(_size(request.resources_bundle, offer) for request in group.requests)
            backlog.tell(ceil(sum(_size(resources, offer) for resources in used)), ceil(queued))


def _size(resources: Mapping[str, float], offer: Mapping[str, float]) -> float:
    """Work that waits inside a placement group asks under other names, and no new replica would help it."""
    shares = (resources.get(name, 0) / offer[name] for name in ("CPU", "GPU", "memory") if offer.get(name))
    return round(max(shares) * offer["CPU"], 4)
