"""Python values as the store's bytes, and back without a copy of any array."""

import pickle
import struct
import sys
from contextlib import suppress
from typing import Any

from rhapsody.client import pickling
from rhapsody.messages.store import MOST_KEY_BYTES, Kind
from rhapsody.wire import npy

_ALIGNMENT = 64


def bad_key(key: object) -> str:
    """Empty for a good one."""
    if isinstance(key, str) and key.isprintable() and 0 < len(key.encode()) <= MOST_KEY_BYTES:
        return ""
    return f"a key is a printable text of 1 to {MOST_KEY_BYTES:,} bytes, not {key!r:.80}"


def encode(value: object) -> tuple[Kind, list[bytes | memoryview]]:
    """The parts may be the value's own memory."""
    if type(value) is bytes:
        return "bytes", [value]
    if (np := sys.modules.get("numpy")) and type(value) in (np.ndarray, np.memmap):
        with suppress(ValueError):
            return "npy", [*npy.parts(value)]  # type: ignore[arg-type]
    buffers: list[pickle.PickleBuffer] = []
    sections = [memoryview(pickling.dumps_beside(value, buffers)), *(buffer.raw() for buffer in buffers)]
    parts: list[bytes | memoryview] = [struct.pack(f"<{len(sections) + 1}Q", len(sections), *map(len, sections))]
    offset = len(parts[0])
    for section in sections:
        parts += bytes(-offset % _ALIGNMENT), section
        offset += len(parts[-2]) + len(section)
    return "pickle", parts


def decode(kind: Kind, data: bytes | memoryview) -> Any:
    if kind == "bytes":
        return bytes(data)
    if kind == "npy":
        return npy.view(data)
    (count,) = struct.unpack_from("<Q", data)
    sections, offset, view = [], 8 * (count + 1), memoryview(data)
    for size in struct.unpack_from(f"<{count}Q", data, 8):
        offset += -offset % _ALIGNMENT
        sections.append(view[offset : offset + size])
        offset += size
    return pickle.loads(sections[0], buffers=sections[1:])
