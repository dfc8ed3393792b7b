"""The one account of who holds which core, GPU and byte."""

from collections.abc import Iterable, Iterator

from rhapsody.messages.allocation import GPU_UNITS, Grant, NodeInfo, Placement, Shape, Slot

MOST_UNPINNED = 256
"""Holders of no core, per node. Each is still a process."""

_UNRESERVED: tuple[int, tuple[str, ...], int] = (0, (), 0)


class Account:
    """What is free on one node."""

    __slots__ = ("cores", "gpus", "info", "kept", "memory", "unpinned")

    def __init__(self, info: NodeInfo) -> None:
        self.info = info
        self.cores = set(range(len(info.cores)))
        self.gpus = dict.fromkeys(info.gpus, GPU_UNITS)
        self.kept = dict.fromkeys(info.gpus, 0)
        """The units of each GPU that replicas hold, which no wait will free."""
        self.memory = info.memory
        self.unpinned = 0


class Ledger:
    def __init__(self, nodes: Iterable[NodeInfo]) -> None:
        self.accounts = {node.name: Account(node) for node in nodes}
        self.cores = self.free_cores = sum(len(account.cores) for account in self.accounts.values())
        self.reserved: dict[str, tuple[int, tuple[str, ...], int]] = {}
        """How many cores, which GPUs and how many bytes per node that `place` leaves alone."""
        # Nodes by their number of free cores, so that a search passes over full nodes unseen.
        self._by_free_cores: dict[int, dict[str, Account]] = {}
        for account in self.accounts.values():
            self._index(account)

    def place(self, shape: Shape) -> Placement | None:
        """The fullest node that takes all ranks, or else as few nodes as possible."""
        ranks = shape.ranks or 1
        if ranks * shape.cores > self.free_cores:
            return None
        if not shape.cores:
            fitting = [account for account in self.accounts.values() if self.room(account, shape)]
            return [(min(fitting, key=lambda account: account.unpinned).info.name, 1)] if fitting else None
        if (shape.ranks_per_node or ranks) < ranks:
            return self._spread_evenly(shape)
        for account in self._with_free_cores(ranks * shape.cores, fullest_first=True):
            if self.room(account, shape) >= ranks:
                return [(account.info.name, ranks)]
        return None if shape.ranks_per_node or ranks == 1 else self._spread(shape)

    def room(self, account: Account, shape: Shape) -> int:
        """How many ranks fit on the node."""
        cores, gpus, memory = self.reserved.get(account.info.name, _UNRESERVED)
        room = (len(account.cores) - cores) // shape.cores if shape.cores else MOST_UNPINNED - account.unpinned
        if shape.memory:
            room = min(room, (account.memory - memory) // shape.memory)
        if shape.gpu_units:
            room = min(room, _gpu_room([units for gpu, units in account.gpus.items() if gpu not in gpus], shape))
        return max(room, 0)

    def reserve(self, shape: Shape, placement: Placement) -> None:
        for node, ranks in placement:
            cores, gpus, memory = self.reserved.get(node, _UNRESERVED)
            if shape.gpu_units:
                gpus += self._gpus_to_drain(self.accounts[node], shape, ranks)
            self.reserved[node] = (cores + ranks * shape.cores, gpus, memory + ranks * shape.memory)

    def reserved_against(self, shape: Shape) -> set[str]:
        """The nodes whose reservation may be waiting for something that a holder of this shape has."""
        return {
            node
            for node, (cores, gpus, memory) in self.reserved.items()
            if len(self.accounts[node].cores) < cores
            or (shape.gpu_units and gpus)
            or (shape.memory and self.accounts[node].memory < memory)
        }

    def grant(self, shape: Shape, placement: Placement) -> Grant:
        slots = []
        for node, ranks in placement:
            account = self.accounts[node]
            free = sorted(account.cores)
            for rank in range(ranks):
                cores = tuple(free[rank * shape.cores : (rank + 1) * shape.cores])
                cpus = tuple(sorted({cpu for core in cores for cpu in account.info.cores[core]}))
                slot = Slot(node, cores, cpus, self._pick_gpus(account, shape), account.info.gpu_mask)
                self.take(shape, slot)
                slots.append(slot)
        return tuple(slots)

    def take(self, shape: Shape, slot: Slot) -> None:
        self._book(shape, slot, -1)

    def release(self, shape: Shape, grant: Grant) -> None:
        for slot in grant:
            if slot.node in self.accounts:
                self._book(shape, slot, +1)

    def grant_replica(self, shape: Shape, placement: Placement) -> Slot:
        (slot,) = self.grant(shape, placement)
        for gpu in slot.gpus:
            self.accounts[slot.node].kept[gpu] += _share(shape)
        return slot

    def release_replica(self, shape: Shape, slot: Slot) -> None:
        self.release(shape, (slot,))
        for gpu in slot.gpus if slot.node in self.accounts else ():
            self.accounts[slot.node].kept[gpu] -= _share(shape)

    def remove_node(self, node: str) -> None:
        account = self.accounts.pop(node)
        self._unindex(account)
        self.cores -= len(account.info.cores)
        self.free_cores -= len(account.cores)

    def _spread(self, shape: Shape) -> Placement | None:
        placement, ranks = [], shape.ranks
        for account in self._with_free_cores(shape.cores, fullest_first=False):
            if taken := min(self.room(account, shape), ranks):
                placement.append((account.info.name, taken))
                ranks -= taken
                if not ranks:
                    return placement
        return None

    def _spread_evenly(self, shape: Shape) -> Placement | None:
        """The last node takes the ranks that are left over, so a smaller one will do."""
        nodes, rest = divmod(shape.ranks, shape.ranks_per_node)
        full: Placement = []
        last: Placement = []
        for account in self._with_free_cores(shape.cores, fullest_first=False):
            room = self.room(account, shape)
            if room >= shape.ranks_per_node and len(full) < nodes:
                full.append((account.info.name, shape.ranks_per_node))
            elif 0 < rest <= room and not last:
                last.append((account.info.name, rest))
            if len(full) == nodes and (last or not rest):
                return full + last
        return None

    def _book(self, shape: Shape, slot: Slot, sign: int) -> None:
        account = self.accounts[slot.node]
        self._unindex(account)
        account.cores.symmetric_difference_update(slot.cores)
        self._index(account)
        self.free_cores += sign * shape.cores
        account.memory += sign * shape.memory
        account.unpinned -= sign * (not shape.cores)
        for gpu in slot.gpus:
            account.gpus[gpu] += sign * _share(shape)

    def _pick_gpus(self, account: Account, shape: Shape) -> tuple[str, ...]:
        if not shape.gpu_units:
            return ()
        # The fullest first, so that fractions leave whole GPUs free.
        fitting = [gpu for gpu in self._unreserved_gpus(account) if account.gpus[gpu] >= _share(shape)]
        return tuple(sorted(fitting, key=account.gpus.__getitem__)[: shape.gpu_units // _share(shape)])

    def _gpus_to_drain(self, account: Account, shape: Shape, ranks: int) -> tuple[str, ...]:
        """The emptiest GPUs that will have room for the ranks once their tasks have ended."""
        chosen: dict[str, int] = {}
        for gpu in sorted(self._unreserved_gpus(account), key=account.gpus.__getitem__, reverse=True):
            eventually = GPU_UNITS - account.kept[gpu]
            if eventually >= _share(shape) and _gpu_room(list(chosen.values()), shape) < ranks:
                chosen[gpu] = eventually
        return tuple(chosen)

    def _unreserved_gpus(self, account: Account) -> list[str]:
        _, reserved, _ = self.reserved.get(account.info.name, _UNRESERVED)
        return [gpu for gpu in account.gpus if gpu not in reserved]

    def _with_free_cores(self, least: int, fullest_first: bool) -> Iterator[Account]:
        for free in sorted(self._by_free_cores, reverse=not fullest_first):
            if free >= least:
                yield from self._by_free_cores[free].values()

    def _index(self, account: Account) -> None:
        self._by_free_cores.setdefault(len(account.cores), {})[account.info.name] = account

    def _unindex(self, account: Account) -> None:
        peers = self._by_free_cores[len(account.cores)]
        del peers[account.info.name]
        if not peers:
            del self._by_free_cores[len(account.cores)]


def _share(shape: Shape) -> int:
    """The units that a rank holds of each of its GPUs."""
    return min(shape.gpu_units, GPU_UNITS)


def _gpu_room(free: list[int], shape: Shape) -> int:
    """How many ranks fit on GPUs with these free units."""
    if shape.gpu_units < GPU_UNITS:
        return sum(units // shape.gpu_units for units in free)
    return free.count(GPU_UNITS) // (shape.gpu_units // GPU_UNITS)
