"""Asks the GPU driver which devices a process sees. It runs alone, since a driver may hang or crash its caller."""

import ctypes
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec

from rhapsody.node.gpus import CUDA, HIP, ROCR

_NO_DEVICE = 100
"""In CUDA and in HIP."""
_CUDA_STUB = 34
"""The toolkit has a library of the driver's name, for linking on machines without one."""


class Sight(msgspec.Struct):
    driver: str = ""
    """Empty where there is none to ask."""
    devices: list[str] = []
    error: str = ""


class _Refused(Exception):
    def __init__(self, call: str, code: int) -> None:
        super().__init__(f"{call} gives error {code}")
        self.code = code


def ask(mask: str, seconds: float) -> Sight:
    command = [sys.executable, "-P", "-m", __name__, mask]
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        output = process.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        process.kill()  # and no wait, since it may be stuck in the kernel
        return Sight("GPU", error="it hangs")
    if process.returncode or not output:
        return Sight("GPU", error=f"it ended its caller with code {process.returncode}")
    return msgspec.json.decode(output.splitlines()[-1], type=Sight)


def _call(library: ctypes.CDLL, name: str, *arguments: object) -> None:
    if code := library[name](*arguments):
        raise _Refused(name, code)


def _cuda(library: ctypes.CDLL) -> list[str]:
    number, device, uuid = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
    # Only the newer call tells the instances of MIG apart.
    identify = "cuDeviceGetUuid_v2" if hasattr(library, "cuDeviceGetUuid_v2") else "cuDeviceGetUuid"
    _call(library, "cuInit", 0)
    _call(library, "cuDeviceGetCount", ctypes.byref(number))
    devices = []
    for index in range(number.value):
        _call(library, "cuDeviceGet", ctypes.byref(device), index)
        _call(library, identify, uuid, device)
        devices.append(uuid.raw.hex())
    return devices


def _hip(library: ctypes.CDLL) -> list[str]:
    number, address = ctypes.c_int(), ctypes.create_string_buffer(64)
    _call(library, "hipGetDeviceCount", ctypes.byref(number))
    devices = []
    for index in range(number.value):
        _call(library, "hipDeviceGetPCIBusId", address, len(address), index)
        devices.append(address.value.decode(errors="replace"))
    return devices


_DRIVERS: tuple[tuple[str, str, tuple[str, ...], Callable[[ctypes.CDLL], list[str]]], ...] = (
    ("CUDA", "libcuda.so.1", (CUDA,), _cuda),
    ("HIP", "libamdhip64.so", (CUDA, ROCR, HIP), _hip),
)


def _look(mask: str) -> Sight:
    """A node may have the libraries of several vendors, so the one that sees devices counts."""
    sights = []
    for name, file, masks, devices in _DRIVERS:
        with suppress(OSError):
            try:
                if mask in masks:
                    sights.append(Sight(name, devices(ctypes.CDLL(file))))
            except _Refused as error:
                if (name, error.code) != ("CUDA", _CUDA_STUB):
                    sights.append(Sight(name, error="" if error.code == _NO_DEVICE else str(error)))
    return max(sights, key=lambda sight: (len(sight.devices), bool(sight.error)), default=Sight())


if __name__ == "__main__":
    print(f"\n{msgspec.json.encode(_look(sys.argv[1])).decode()}")
