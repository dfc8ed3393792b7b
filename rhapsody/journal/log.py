"""The journal file: append-only, versioned and checksummed, with one writer."""

import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO
from zlib import crc32

from msgspec import DecodeError, msgpack

from rhapsody.errors import RhapsodyError, SpecError
from rhapsody.messages.records import Record

VERSION = 1
SYNC_SECONDS = 0.05

_MAGIC = b"rhapsody journal "
_FIRST_LINE = b"%s%d\n" % (_MAGIC, VERSION)
# The length is there twice, so that a damaged one is not mistaken for a record that the end of the file cut off.
_HEADER = struct.Struct("<III")
_ONES = 0xFFFFFFFF
_encode = msgpack.Encoder().encode
_decode = msgpack.Decoder(Record).decode


def journal_path(run_dir: Path) -> Path:
    return run_dir / "journal"


def read_records(run_dir: Path) -> Iterator[Record]:
    path = journal_path(run_dir)
    for end, body in _scan(path):
        try:
            yield _decode(body)
        except DecodeError as error:
            raise RhapsodyError(f"{path} has a record before byte {end} that cannot be read: {error}") from None


def _scan(path: Path) -> Iterator[tuple[int, bytes]]:
    """Each whole record and the offset of its end. A torn tail is dropped."""
    # Not mapped into memory: a new writer cuts off a torn tail, and a reader of that would die of SIGBUS.
    with path.open("rb") as file:
        first_line = file.readline(64)
        if first_line != _FIRST_LINE:
            _check_is_torn(path, first_line, file)
            return
        offset = len(first_line)
        while len(header := file.read(_HEADER.size)) == _HEADER.size:
            length, inverse, checksum = _HEADER.unpack(header)
            length = length if length == inverse ^ _ONES else 0
            body = file.read(length)
            if len(body) < length:
                return
            if not body or crc32(body) != checksum:
                if (body or header)[-1] or not _only_zeros_follow(file):
                    raise RhapsodyError(f"{path} is damaged at byte {offset}")
                return
            offset += _HEADER.size + length
            yield offset, body


def _check_is_torn(path: Path, first_line: bytes, file: BinaryIO) -> None:
    """Raises unless the file is a journal of ours whose first write was cut short."""
    if _FIRST_LINE.startswith(first_line.rstrip(b"\0")) and (b"\0" not in first_line or _only_zeros_follow(file)):
        return
    if not first_line.startswith(_MAGIC):
        raise SpecError(f"{path} is not a Rhapsody journal")
    found = first_line.removeprefix(_MAGIC).decode(errors="replace").strip()
    raise SpecError(f"{path} has format version {found}, and this Rhapsody reads {VERSION}. Upgrade it")


def _only_zeros_follow(file: BinaryIO) -> bool:
    """After a power cut, a file can end in zeros where its last writes should be."""
    return not any(block.strip(b"\0") for block in iter(lambda: file.read(1 << 20), b""))


class JournalWriter:
    """`commit` writes what was appended. A thread syncs it to disk soon after, off the path of results."""

    def __init__(self, run_dir: Path) -> None:
        path = journal_path(run_dir)
        self._written = max((end for end, _ in _scan(path)), default=0) if path.exists() else 0
        self._fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        os.ftruncate(self._fd, self._written)
        self._buffer = bytearray(b"" if self._written else _FIRST_LINE)
        self._sync_error: OSError | None = None
        self._closing = threading.Event()
        self._syncer = threading.Thread(target=self._sync, name="journal sync", daemon=True)
        self._syncer.start()

    def append(self, record: Record) -> int:
        """Returns the record's offset."""
        body = _encode(record)
        buffer = self._buffer
        offset = self._written + len(buffer)
        buffer += _HEADER.pack(len(body), len(body) ^ _ONES, crc32(body))
        buffer += body
        return offset

    def commit(self) -> None:
        if self._sync_error:
            raise self._sync_error
        while self._buffer:
            written = os.write(self._fd, self._buffer)
            del self._buffer[:written]
            self._written += written

    def read(self, offset: int) -> Record:
        self.commit()
        length, _, _ = _HEADER.unpack(os.pread(self._fd, _HEADER.size, offset))
        record: Record = _decode(os.pread(self._fd, length, offset + _HEADER.size))
        return record

    def close(self) -> None:
        self.commit()
        self._closing.set()
        self._syncer.join()
        os.fdatasync(self._fd)
        os.close(self._fd)

    def _sync(self) -> None:
        synced = 0
        while not self._closing.wait(SYNC_SECONDS):
            if synced != self._written:
                synced = self._written
                try:
                    os.fdatasync(self._fd)
                except OSError as error:
                    self._sync_error = error
