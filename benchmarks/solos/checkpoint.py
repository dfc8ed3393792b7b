"""A task saves and restores 512 MiB of tensors, in turn with the other ways to do that."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workloads import check

import rhapsody as rh

ELEMENTS, PER_PAGE = (512 << 20) // 4, 1024
ROUNDS = 9


def checkpoint(scratch: Path) -> dict[str, list[float]]:
    """The C library reuses the memory of tensors under 32 MiB, and gets fresh pages for larger ones."""
    figures = {}
    for tensors in (4, 32):
        with rh.Session(scratch / f"run{tensors}", cores=2) as session:
            measured = session.submit(_measure, str(scratch), tensors).result()
        figures |= {f"{figure}, {tensors} tensors": rounds for figure, rounds in measured.items()}
    return figures


def _measure(scratch: str, tensors: int) -> dict[str, list[float]]:
    import numpy as np
    import torch
    import torch.distributed.checkpoint as dcp

    def timed(figure: str, work: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = work(*args, **kwargs)
        figures[figure].append((time.perf_counter() - start) * 1000)
        return result

    def copy() -> None:
        for name, tensor in state.items():
            np.copyto(kept[name], tensor.numpy())

    def in_memory(load: Callable[[], dict[str, Any]]) -> list[float]:
        """A mapping has cost nothing until its pages are touched."""
        return [tensor[::PER_PAGE].mean().item() for tensor in load().values()]

    warnings.simplefilter("ignore")  # that there is no process group
    ours, file, figures = rh.context().checkpoint, f"{scratch}/state.pt", defaultdict(list)
    state = {f"layer{number}": torch.zeros(ELEMENTS // tensors) for number in range(tensors)}
    kept = {name: np.ones(ELEMENTS // tensors, np.float32) for name in state}
    for step in range(1 + ROUNDS):
        for tensor in state.values():
            tensor.fill_(step)
        timed("ms for a plain copy", copy)
        timed("ms that `save` blocks" if step else "ms that the first `save` blocks", ours.save, step, state)
        ours.wait()
    for step in range(1 + ROUNDS):
        timed("ms that `async_save` blocks", dcp.async_save, state, checkpoint_id=f"{scratch}/dcp{step % 2}").result()
    torch.save(state, file)
    loads = {
        "ms to `restore`": lambda: ours.restore()[1],
        "ms for `torch.load`": lambda: torch.load(file),
        "ms for `torch.load(mmap=True)`": lambda: torch.load(file, mmap=True),
    }
    for _ in range(1 + ROUNDS):
        for figure, load in loads.items():
            check([ROUNDS] * tensors, timed(figure, in_memory, load))
    return {figure: rounds[-ROUNDS:] for figure, rounds in figures.items()}
