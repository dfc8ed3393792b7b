"""The sensors of GPUs, through NVML and amdsmi. A card may be several GPUs, and is read once."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from rhapsody.messages.allocation import NodeInfo
from rhapsody.node import gpus
from rhapsody.node.sensors.host import Read, Unreadable

_MOST_WATTS = 10_000
"""Drivers have given 65,535 and more for "unknown"."""


class Card(NamedTuple):
    kind: str
    gpus: tuple[str, ...]
    read: Read
    limit: float | None


def find_cards(node: NodeInfo) -> tuple[list[Card], str]:
    """Those of the node's GPUs that can be read, and why the others cannot."""
    libraries: dict[str, Callable[[NodeInfo], list[Card]]] = {"NVML": _nvidia, "amdsmi": _amd}
    troubles = []
    for name in {gpus.CUDA: ("NVML", "amdsmi"), gpus.ZE: ()}.get(node.gpu_mask, ("amdsmi",)):
        try:
            if cards := [card for card in libraries[name](node) if card.gpus]:
                return cards, f"{name} does not know them"
            troubles.append(f"{name} does not know them")
        except ModuleNotFoundError:
            troubles.append(f"{name} is not installed (pip install 'rhapsody-hpc[gpu]')")
        except Exception as error:  # without its driver, amdsmi fails in its import, with a KeyError
            troubles.append(f"{name} fails with {error!r:.100}")
    return [], ", and ".join(troubles) or "Intel's GPUs are not read"


def _nvidia(node: NodeInfo) -> list[Card]:
    import pynvml

    def card_of(gpu: str) -> str | None:
        if gpu.startswith("MIG-"):
            card = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(pynvml.nvmlDeviceGetHandleByUUID(gpu))
            return str(pynvml.nvmlDeviceGetUUID(card))
        return next((uuid for index, uuid in enumerate(handles) if gpus.is_among(gpu, (str(index), uuid))), None)

    def read(handle: Any) -> float:
        try:
            return _plausible(pynvml.nvmlDeviceGetPowerUsage(handle) / 1000)
        except pynvml.NVMLError as error:
            raise Unreadable(f"says: {error}") from None

    def limit(handle: Any) -> float | None:
        with suppress(pynvml.NVMLError):
            return float(pynvml.nvmlDeviceGetEnforcedPowerLimit(handle)) / 1000
        return None

    pynvml.nvmlInit()
    listed = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    handles = {str(pynvml.nvmlDeviceGetUUID(handle)): handle for handle in listed}
    cards = {gpu: card_of(gpu) for gpu in node.gpus}
    return [
        Card("NVML", tuple(gpu for gpu in node.gpus if cards[gpu] == uuid), partial(read, handle), limit(handle))
        for uuid, handle in handles.items()
    ]


def _amd(node: NodeInfo) -> list[Card]:
    import amdsmi

    def figures(handle: Any) -> list[float]:
        """MI300 has only the first, and MI200 only the second."""
        try:
            info = amdsmi.amdsmi_get_power_info(handle)
        except amdsmi.AmdSmiException as error:
            raise Unreadable(f"says: {error}") from None
        values = (info.get(f"{which}_socket_power") for which in ("current", "average"))
        return [value if isinstance(value, int | float) and value < _MOST_WATTS else 0 for value in values]

    def read(handle: Any) -> float:
        current, average = figures(handle)
        return _plausible(current or average)

    def is_second_die(handle: Any, first: Any) -> bool:
        """An MI250X gives the watts of both of its GPUs on the first."""
        with suppress(Unreadable):
            current, average = figures(first)
            return bool(average and not current and not any(figures(handle)))
        return False

    amdsmi.amdsmi_init()
    handles: dict[str, Any] = {}
    for handle in amdsmi.amdsmi_get_processor_handles():
        # The partitions of one card differ only in the address's last digit.
        handles.setdefault(amdsmi.amdsmi_get_gpu_device_bdf(handle).lower()[:-1], handle)
    addresses = sorted(handles)
    known = gpus.addresses_of(node.gpu_mask, node.gpus, os.environ, [f"{address}0" for address in addresses])
    on = {
        address: [gpu for gpu, card in zip(node.gpus, known, strict=True) if card[:-1] == address]
        for address in handles
    }
    for first, second in zip(addresses[::2], addresses[1::2], strict=False):
        if is_second_die(handles[second], handles[first]):
            on[first] += on.pop(second)
    return [Card("amdsmi", tuple(ids), partial(read, handles[address]), None) for address, ids in on.items()]


def _plausible(watts: float) -> float:
    if not 0 < watts < _MOST_WATTS:
        raise Unreadable("gives no watts")
    return float(watts)
