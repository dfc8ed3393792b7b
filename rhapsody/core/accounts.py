"""What is free on one node, and what is set aside there."""

from copy import copy

from rhapsody.messages.allocation import GPU_UNITS, NodeInfo, Shape, Slot

MOST_UNPINNED = 256
"""Holders of no core, per node. Each is still a process."""


def gpu_share(shape: Shape) -> int:
    """The units that a rank holds of each of its GPUs."""
    return min(shape.gpu_units, GPU_UNITS)


class Amount:
    """So many cores, whichever they are, so many units of certain GPUs, and so many bytes."""

    __slots__ = ("cores", "gpus", "memory")

    def __init__(self) -> None:
        self.cores = self.memory = 0
        self.gpus: dict[str, int] = {}

    def add(self, shape: Shape, slot: Slot, sign: int = 1) -> None:
        self.cores += sign * len(slot.cores)
        self.memory += sign * shape.memory
        for gpu in slot.gpus:
            self.gpus[gpu] = self.gpus.get(gpu, 0) + sign * gpu_share(shape)


class Account:
    __slots__ = ("claimed", "closed", "cores", "gpus", "info", "memory", "reserved", "unpinned")

    def __init__(self, info: NodeInfo) -> None:
        self.info = info
        self.cores = set(range(len(info.cores)))
        self.gpus = dict.fromkeys(info.gpus, GPU_UNITS)
        self.memory = info.memory
        self.unpinned = 0
        self.closed = False
        """It is quarantined: what runs here goes on, and nothing is added."""
        self.claimed: Amount | None = None
        """For replicas, and for parents that want their cores back. No task gets it."""
        self.reserved: Amount | None = None
        """What the reservation needs here, less what it expects from running tasks. A guest may borrow it."""

    def snapshot(self) -> "Account":
        """A copy in which nothing is set aside."""
        twin = copy(self)
        twin.cores, twin.gpus = self.cores.copy(), self.gpus.copy()
        twin.claimed = twin.reserved = None
        return twin

    def room(self, shape: Shape, borrow: bool = False) -> int:
        """How many ranks fit."""
        cores, gpus, memory = self._available(borrow)
        room = cores // shape.cores if shape.cores else MOST_UNPINNED - self.unpinned
        if room <= 0 or self.closed or self.info.name in shape.avoid:
            return 0
        if shape.memory:
            room = min(room, memory // shape.memory)
        if shape.gpu_units >= GPU_UNITS:
            room = min(room, [*gpus.values()].count(GPU_UNITS) // (shape.gpu_units // GPU_UNITS))
        elif shape.gpu_units:
            room = min(room, sum(units // shape.gpu_units for units in gpus.values() if units > 0))
        return max(room, 0)

    def pick(self, shape: Shape, borrow: bool) -> Slot:
        """Which of the free cores and GPUs a rank gets."""
        gpus = self._pick_gpus(shape, borrow) if shape.gpu_units else ()
        cores = self._by_nearness(gpus) if self.info.gpu_cores else sorted(self.cores)
        return self.slot(cores[: shape.cores], gpus)

    def slot(self, cores: list[int], gpus: tuple[str, ...]) -> Slot:
        info = self.info
        cpus = sorted({cpu for core in cores for cpu in info.cores[core]})
        return Slot(info.name, tuple(sorted(cores)), tuple(cpus), gpus, info.gpu_mask)

    def book(self, shape: Shape, slot: Slot, sign: int) -> None:
        self.cores.symmetric_difference_update(slot.cores)
        self.memory += sign * shape.memory
        self.unpinned -= sign * (not shape.cores)
        for gpu in slot.gpus:
            self.gpus[gpu] += sign * gpu_share(shape)

    def _available(self, borrow: bool) -> tuple[int, dict[str, int], int]:
        cores, gpus, memory = len(self.cores), self.gpus, self.memory
        if self.claimed or self.reserved:
            for aside in (self.claimed, None if borrow else self.reserved):
                if aside:
                    cores -= max(aside.cores, 0)
                    memory -= max(aside.memory, 0)
                    if aside.gpus:
                        gpus = {gpu: units - max(aside.gpus.get(gpu, 0), 0) for gpu, units in gpus.items()}
        return cores, gpus, memory

    def _pick_gpus(self, shape: Shape, borrow: bool) -> tuple[str, ...]:
        """The fullest first, so that fractions leave whole GPUs free. Then those with free cores nearby."""
        _, available, _ = self._available(borrow)
        near = dict(zip(self.info.gpus, self.info.gpu_cores, strict=False))
        fitting = [gpu for gpu, units in available.items() if units >= gpu_share(shape)]
        fitting.sort(key=lambda gpu: (self.gpus[gpu], len(self.cores.intersection(near.get(gpu, ()))) < shape.cores))
        return tuple(fitting[: shape.gpu_units // gpu_share(shape)])

    def _by_nearness(self, gpus: tuple[str, ...]) -> list[int]:
        """First the cores near these GPUs, and last those near the free GPUs that will be picked next."""
        ours: set[int] = set()
        wanted: dict[int, int] = {}
        for place, (gpu, cores) in enumerate(zip(self.info.gpus, self.info.gpu_cores, strict=True)):
            if gpu in gpus:
                ours.update(cores)
            elif self.gpus[gpu]:
                wanted = dict.fromkeys(cores, len(self.gpus) - place) | wanted
        return sorted(self.cores, key=lambda core: (core not in ours, wanted.get(core, 0), core))
