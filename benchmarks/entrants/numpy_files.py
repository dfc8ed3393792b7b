"""`np.save` and `np.load`, at their best: in /dev/shm, and with the file mapped and not read."""

import tempfile
from pathlib import Path

import coupling
import numpy as np


class Files:
    def __init__(self, folder: str) -> None:
        self.folder = Path(folder)

    def put(self, key: str, array: np.ndarray) -> None:
        np.save(self.folder / key, array)

    def get(self, key: str) -> np.ndarray:
        return np.load(self.folder / f"{key}.npy", mmap_mode="r")

    def delete(self, key: str) -> None:
        (self.folder / f"{key}.npy").unlink()


def array(scratch: Path) -> list[float]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        return coupling.between_processes(lambda: Files(folder), scratch)
