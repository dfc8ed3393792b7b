"""The files that values name, and their sizes and times."""

import os
import stat
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import partial
from hashlib import blake2b
from types import MappingProxyType, MethodType
from typing import Any

from rhapsody.client.completed import Completed
from rhapsody.client.digest import is_users
from rhapsody.messages.evidence import Stamp

NAMELESS = frozenset({type(None), bool, int, float, complex})
"""No value of these types names a file."""

_LONGEST_PATH = 4095
_MANY = 32
"""For more names than this, listing their folder is cheaper than asking about each."""
_OF_THE_KERNEL = (b"/proc/", b"/sys/", b"/dev/fd/", b"/dev/std")


def stamp(path: bytes) -> Stamp | None:
    """None for what is neither a file nor a folder."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    if stat.S_ISDIR(found.st_mode):
        return _of_folder(path)
    return (found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else None


def _of_folder(top: bytes) -> Stamp:
    """Python writes `__pycache__` into folders that it only reads from."""
    size, hashed, seen = 0, blake2b(digest_size=7), set()
    for folder, folders, names in os.walk(top, followlinks=True):
        real = os.path.realpath(folder)
        folders[:] = [] if real in seen else sorted(name for name in folders if name != b"__pycache__")
        seen.add(real)
        for name in sorted(names):
            with suppress(OSError):
                found = os.stat(path := os.path.join(folder, name))
                size += found.st_size
                hashed.update(b"%s\0%d %d\0" % (path, found.st_size, found.st_mtime_ns))
    return size, int.from_bytes(hashed.digest())


def of_files(names: Iterable[bytes], folder: bytes) -> dict[bytes, Stamp]:
    """For those of the names that lead to a regular file."""
    names = set(names)
    stamps = {}
    for name in names if len(names) <= _MANY else _listed(names, folder):
        if found := of_file(os.path.join(folder, name)):
            stamps[resolved(name, folder)] = found
    return stamps


def of_file(path: bytes) -> Stamp | None:
    """None for all but a regular file."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    is_file = stat.S_ISREG(found.st_mode) and not path.startswith(_OF_THE_KERNEL)
    return (found.st_size, found.st_mtime_ns) if is_file else None


def resolved(name: bytes, folder: bytes) -> bytes:
    """`..` stays, since it may follow a link."""
    path = os.path.join(folder, name)
    return path if b".." in path else os.path.normpath(path)


def _listed(names: set[bytes], folder: bytes) -> Iterator[bytes]:
    by_folder: defaultdict[bytes, list[bytes]] = defaultdict(list)
    for name in names:
        by_folder[name[: name.rfind(b"/") + 1]].append(name)
    for parent, inside in by_folder.items():
        if len(inside) > _MANY:
            with suppress(OSError, ValueError):
                present = set(os.listdir(os.path.join(folder, parent)))
                inside = [name for name in inside if name[len(parent) :] in present]
        yield from inside


def names_in(value: object) -> Iterator[bytes]:
    """Each text or path in a value, its containers and the user's objects, and what follows the `=` of an option."""
    todo: list[Any] = [value]
    seen: dict[int, object] = {}
    while todo:
        part = todo.pop()
        if isinstance(part, str | bytes | os.PathLike):
            yield from _as_names(part)
        elif id(part) not in seen:
            seen[id(part)] = part
            inner = _parts(part)
            if not NAMELESS.issuperset(map(type, inner)):
                todo += [item for item in inner if type(item) not in NAMELESS]


def _as_names(text: Any) -> Iterator[bytes]:
    with suppress(TypeError, ValueError):
        if 0 < len(text := os.fspath(text)) <= _LONGEST_PATH:
            name = os.fsencode(text)
            yield name
            if after := name.partition(b"=")[2]:
                yield after
            if name.startswith(b"~/"):
                yield os.path.expanduser(name)


def _parts(value: Any) -> Iterable[Any]:
    kind = type(value)
    if isinstance(value, list | tuple | set | frozenset | deque | UserList):
        return value
    if isinstance(value, dict | UserDict | ChainMap | MappingProxyType):
        return [*value, *value.values()]
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return (value.__self__,)
    if isinstance(value, Completed):
        return [where for where in (value._exited.stdout, value._exited.stderr) if isinstance(where, str)]
    if kind.__module__ == "numpy":
        return value.ravel().tolist() if kind.__name__ == "ndarray" and value.dtype.kind in "UO" else ()
    if is_dataclass(kind):
        return [getattr(value, field.name, None) for field in fields(kind)]
    if kind.__name__ in ("Namespace", "SimpleNamespace") or is_users(kind.__module__):
        slots = getattr(kind, "__slots__", ())
        return [*getattr(value, "__dict__", {}).values(), *(getattr(value, name, None) for name in slots)]
    return ()


def complaint(path: bytes, then: Stamp, now: Stamp | None) -> str:
    """Empty if nothing has changed."""
    return "" if now == then else f"{shown(path)} {'has changed' if now else 'is gone'}"


def shown(path: bytes) -> str:
    return path.decode(errors="backslashreplace")
