"""Append-only files, two per node, for output and for large values."""

import os
from pathlib import Path

from rhapsody.errors import RhapsodyError
from rhapsody.messages.values import INLINE_LIMIT, Blob, Stored


def append(run_dir: str, segment: str, data: bytes | bytearray) -> Stored:
    """Only one node appends to a segment, since appends from several are not atomic on NFS."""
    extents = []
    # Closing the file is what makes the bytes visible to other NFS clients.
    with open(os.path.join(run_dir, "segments", segment), "ab", buffering=0) as file:
        rest = memoryview(data)
        while rest:
            written = file.write(rest)
            extents.append((file.tell() - written, written))
            rest = rest[written:]
    return Stored(segment, extents)


def to_blob(run_dir: str, node: str, data: bytes) -> Blob:
    return data if len(data) <= INLINE_LIMIT else append(run_dir, f"{node}.values", data)


def read(run_dir: str | Path, blob: Blob) -> bytes:
    if isinstance(blob, bytes):
        return blob
    path = os.path.join(run_dir, "segments", blob.segment)
    parts = []
    with open(path, "rb") as file:
        for offset, length in blob.extents:
            file.seek(offset)
            parts.append(file.read(length))
            if len(parts[-1]) < length:
                raise RhapsodyError(f"{path} ends before byte {offset + length}")
    return b"".join(parts)


def service_log(run_dir: str | Path, service: str, replica: int | str) -> Path:
    return Path(run_dir, "services", service, f"{replica}.log")


def run_log(run_dir: str | Path) -> Path:
    return Path(run_dir, "rhapsody.log")


def tail(path: str | Path, size: int = 8192) -> bytes:
    """The end of a log, or nothing if it cannot be read: it only ever adds to another error."""
    if not os.path.isfile(path):  # opening a named pipe would block
        return b""
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read(size)
    except OSError:
        return b""


def last_lines(output: bytes | bytearray, lines: int = 25) -> str:
    return "\n".join(output.decode(errors="replace").rstrip().splitlines()[-lines:])
