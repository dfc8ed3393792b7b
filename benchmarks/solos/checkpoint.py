"""A task saves and restores 512 MiB of tensors, in turn with the other ways to do that."""

import time
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from workloads import check

import rhapsody as rh

TENSORS, ELEMENTS, PER_PAGE = 32, 4 << 20, 1024
ROUNDS = 9


def checkpoint(scratch: Path) -> dict[str, list[float]]:
    with rh.Session(scratch / "run", cores=2) as session:
        return session.submit(_measure, scratch).result()


def _measure(scratch: Path) -> dict[str, list[float]]:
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
    ours, file, figures = rh.context().checkpoint, scratch / "state.pt", defaultdict(list)
    state = {f"layer{number}": torch.zeros(ELEMENTS) for number in range(TENSORS)}
    kept = {name: np.ones(ELEMENTS, np.float32) for name in state}
    for step in range(1 + ROUNDS):
        for tensor in state.values():
            tensor.fill_(step)
        timed("ms for a plain copy", copy)
        timed("ms that `save` blocks" if step else "ms that the first `save` blocks", ours.save, step, state)
        ours.wait()
    for step in range(1 + ROUNDS):
        timed("ms that `async_save` blocks", dcp.async_save, state, checkpoint_id=scratch / f"dcp{step % 2}").result()
    torch.save(state, file)
    loads = {
        "ms to `restore`": lambda: ours.restore()[1],
        "ms for `torch.load`": lambda: torch.load(file),
        "ms for `torch.load(mmap=True)`": lambda: torch.load(file, mmap=True),
    }
    for _ in range(1 + ROUNDS):
        for figure, load in loads.items():
            check([ROUNDS] * TENSORS, timed(figure, in_memory, load))
    return {figure: rounds[-ROUNDS:] for figure, rounds in figures.items()}
