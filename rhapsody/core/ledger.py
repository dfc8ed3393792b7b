"""The one account of who holds which core, GPU and byte."""

from collections.abc import Iterable, Iterator

from rhapsody.messages.allocation import GPU_UNITS, Grant, NodeInfo, Placement, Shape, Slot


class Account:
    """What is free on one node."""

    __slots__ = ("cores", "gpus", "info", "memory", "unpinned")

    def __init__(self, info: NodeInfo) -> None:
        self.info = info
        self.cores = set(range(len(info.cores)))
        self.gpus = dict.fromkeys(info.gpus, GPU_UNITS)
        self.memory = info.memory
        self.unpinned = 0


class Ledger:
    def __init__(self, nodes: Iterable[NodeInfo]) -> None:
        self.accounts = {node.name: Account(node) for node in nodes}
        self.cores = self.free_cores = sum(len(account.cores) for account in self.accounts.values())
        self.reserved: dict[str, tuple[int, int, int]] = {}
        """Cores, whole GPUs and bytes per node that `place` leaves alone."""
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
        per_node = shape.ranks_per_node or ranks
        if per_node >= ranks:
            for account in self._with_free_cores(ranks * shape.cores, fullest_first=True):
                if self.room(account, shape) >= ranks:
                    return [(account.info.name, ranks)]
            if shape.ranks_per_node or ranks == 1:
                return None
        placement = []
        for account in self._with_free_cores(shape.cores, fullest_first=False):
            wanted = min(per_node, ranks)
            taken = min(self.room(account, shape), wanted)
            if taken == wanted or (taken and not shape.ranks_per_node):
                placement.append((account.info.name, taken))
                ranks -= taken
                if not ranks:
                    return placement
        return None

    def room(self, account: Account, shape: Shape) -> int:
        """How many ranks fit on the node."""
        cores, gpus, memory = self.reserved.get(account.info.name, (0, 0, 0))
        room = (len(account.cores) - cores) // shape.cores if shape.cores else 1
        if shape.memory:
            room = min(room, (account.memory - memory) // shape.memory)
        if shape.gpu_units:
            free = sorted(account.gpus.values(), reverse=True)[gpus:]
            if shape.gpu_units < GPU_UNITS:
                room = min(room, sum(units // shape.gpu_units for units in free))
            else:
                room = min(room, free.count(GPU_UNITS) // (shape.gpu_units // GPU_UNITS))
        return max(room, 0)

    def reserve(self, shape: Shape, placement: Placement) -> None:
        for node, ranks in placement:
            cores, gpus, memory = self.reserved.get(node, (0, 0, 0))
            self.reserved[node] = (
                cores + ranks * shape.cores,
                gpus - ranks * shape.gpu_units // -GPU_UNITS,  # rounds up
                memory + ranks * shape.memory,
            )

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

    def remove_node(self, node: str) -> None:
        account = self.accounts.pop(node)
        self._unindex(account)
        self.cores -= len(account.info.cores)
        self.free_cores -= len(account.cores)

    def _book(self, shape: Shape, slot: Slot, sign: int) -> None:
        account = self.accounts[slot.node]
        self._unindex(account)
        account.cores.symmetric_difference_update(slot.cores)
        self._index(account)
        self.free_cores += sign * shape.cores
        account.memory += sign * shape.memory
        account.unpinned -= sign * (not shape.cores)
        for gpu in slot.gpus:
            account.gpus[gpu] += sign * min(shape.gpu_units, GPU_UNITS)

    @staticmethod
    def _pick_gpus(account: Account, shape: Shape) -> tuple[str, ...]:
        if not shape.gpu_units:
            return ()
        each = min(shape.gpu_units, GPU_UNITS)
        # The fullest first, so that fractions leave whole GPUs free.
        fitting = sorted((gpu for gpu, free in account.gpus.items() if free >= each), key=account.gpus.__getitem__)
        return tuple(fitting[: shape.gpu_units // each])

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
