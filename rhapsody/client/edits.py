"""Keeps this process's copies of the user's modules up with their files, which a client may edit during the run."""

import os
import sys
import time
from contextlib import suppress
from importlib import invalidate_caches
from importlib.util import cache_from_source
from itertools import dropwhile

from rhapsody.client.digest import is_users

_TICK_NANOSECONDS = 10_000_000
"""How far the clock of files can lag."""


class _Edits:
    def __init__(self) -> None:
        self.count = 0
        """Whatever was taken from a module is outdated when this goes up."""
        self._looked, self._imported = time.time_ns(), 0
        self._files: dict[str, tuple[str, int | None]] = {}
        """Each module's file, and that file's time if it is known to be the one that was imported."""

    def before_import_from(self, folder: str) -> None:
        if folder not in sys.path:
            sys.path.insert(0, folder)
        invalidate_caches()
        self.drop_changed()

    def drop_changed(self) -> None:
        """So that they are imported anew, as are all later ones, which may hold something of theirs."""
        self._note_new()
        if not (changed := {name for name, (file, known) in self._files.items() if _time_of(file) != known}):
            return
        for name in changed:
            with suppress(OSError):  # it would pass for current after an edit within the same second
                os.unlink(cache_from_source(self._files[name][0]))
        # A module takes its place in `sys.modules` when its import ends.
        for name in [*dropwhile(lambda name: name not in changed, sys.modules.copy()), *changed]:
            if self._files.pop(name, None):
                _drop(name)
        invalidate_caches()
        self.count, self._imported = self.count + 1, len(sys.modules)

    def _note_new(self) -> None:
        looked, self._looked = self._looked, time.time_ns()
        if len(sys.modules) == self._imported:
            return
        modules = sys.modules.copy()
        self._imported = len(modules)
        for name in modules.keys() - self._files.keys() - {"__main__"}:
            file = getattr(modules[name], "__dict__", {}).get("__file__")
            if isinstance(file, str) and file.endswith(".py") and is_users(name) and (written := _time_of(file)):
                self._files[name] = file, None if looked - _TICK_NANOSECONDS < written <= self._looked else written


def _drop(name: str) -> None:
    """`from package import module` would find it in its package."""
    package, _, last = name.rpartition(".")
    variables = getattr(sys.modules.get(package), "__dict__", {})
    if (module := sys.modules.pop(name, None)) and variables.get(last) is module:
        del variables[last]


def _time_of(file: str) -> int:
    with suppress(OSError):
        return os.stat(file).st_ctime_ns
    return 0


edits = _Edits()
