"""Redis, which SmartSim couples through: on a Unix socket, with nothing saved, through redis-py with hiredis."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import coupling
import numpy as np
import redis
from workloads import check


class Arrays:
    def __init__(self, address: Path) -> None:
        self.client = redis.Redis(unix_socket_path=str(address))

    def put(self, key: str, array: np.ndarray) -> None:
        self.client.set(key, array.view("u1").data)

    def get(self, key: str) -> np.ndarray:
        return np.frombuffer(self.client.get(key))

    def delete(self, key: str) -> None:
        self.client.delete(key)


def array(scratch: Path) -> list[float]:
    with _server(scratch) as address:
        return coupling.between_processes(lambda: Arrays(address), scratch)


def small(scratch: Path) -> list[float]:
    with _server(scratch) as address:
        client = Arrays(address).client
        return coupling.small_round_trips(client.set, client.get)


@contextmanager
def _server(scratch: Path) -> Iterator[Path]:
    check(True, redis.utils.HIREDIS_AVAILABLE)
    address = scratch / "redis"
    with subprocess.Popen(["redis-server", "--port", "0", "--unixsocket", address, "--save", ""]) as server:
        try:
            while not address.exists() and server.poll() is None:
                time.sleep(0.01)
            yield address
        finally:
            server.kill()
