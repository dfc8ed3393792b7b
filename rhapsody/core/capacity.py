"""What can ever fit: the allocation, less the replicas that services must keep."""

from collections.abc import Iterable

from rhapsody.core.ledger import Ledger
from rhapsody.messages.allocation import GPU_UNITS, NodeInfo, Placement, Shape, Slot
from rhapsody.messages.values import Failure
from rhapsody.specs.units import count, format_size


def describe(shape: Shape) -> str:
    parts = [count(shape.cores, "core")]
    if shape.gpu_units:
        parts.append(count(shape.gpu_units / GPU_UNITS, "GPU"))
    if shape.memory:
        parts.append(format_size(shape.memory))
    each = " and ".join(parts)
    if not shape.ranks:
        return each
    spread = f", {shape.ranks_per_node} to a node" if shape.ranks_per_node else ""
    return f"{count(shape.ranks, 'rank')} of {each}{spread}"


class Capacity:
    def __init__(self, nodes: Iterable[NodeInfo]) -> None:
        self._ledger = Ledger(nodes)
        self._placements: dict[Shape, Placement | None] = {}
        self._services: dict[str, None] = {}

    def keep(self, service: str, shape: Shape, slot: Slot | None) -> Placement | None:
        """Sets a replica aside where it runs, or where it would fit. None if it fits nowhere."""
        placement = [(slot.node, 1)] if slot else self._ledger.place(shape)
        if placement is None:
            return None
        if slot:
            self._ledger.take(shape, slot)
        else:
            self._ledger.grant(shape, placement)
        self._placements.clear()
        if shape.cores or shape.gpu_units or shape.memory:
            self._services[service] = None
        return placement

    def place(self, shape: Shape) -> Placement | None:
        if shape not in self._placements:
            self._placements[shape] = self._ledger.place(shape)
        return self._placements[shape]

    def refusal(self, shape: Shape) -> Failure | None:
        """Why the shape can never fit, if so."""
        if self.place(shape):
            return None
        beside = f" beside the replicas of {', '.join(map(repr, self._services))}" if self._services else ""
        shortage, advice = self._shortage(shape)
        return Failure("unfit", f"asks for {describe(shape)}, but {shortage}{beside}.{advice}")

    def _shortage(self, shape: Shape) -> tuple[str, str]:
        accounts = self._ledger.accounts.values()
        if not accounts:
            return "no node is left", ""
        largest = "the largest node has" if len(accounts) > 1 else "the allocation has"
        spread = " Use ranks to span nodes." if len(accounts) > 1 and not shape.ranks else ""
        cores = max(len(account.cores) for account in accounts)
        if shape.cores > cores:
            return f"{largest} {count(cores, 'core')}", spread
        gpus = max(sum(account.gpus.values()) for account in accounts)
        if shape.gpu_units > gpus:
            return f"{largest} {count(gpus / GPU_UNITS, 'GPU')}", spread if gpus else ""
        memory = max(account.memory for account in accounts)
        if shape.memory > memory:
            return f"{largest} {format_size(memory)}", spread
        if not shape.ranks:
            return "no node has room for that", ""
        rooms = [self._ledger.room(account, shape) for account in accounts]
        if per_node := min(shape.ranks_per_node, shape.ranks):
            nodes = sum(room >= per_node for room in rooms)
            return f"there is room for {count(per_node, 'rank')} on {count(nodes, 'node')}", ""
        return f"the allocation has room for {count(sum(rooms), 'such rank')}", ""
