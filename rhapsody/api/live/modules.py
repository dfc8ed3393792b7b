"""The user's modules in the server. A client may write or change one while the run is live."""

import os
import sys
import time
from contextlib import suppress
from importlib import invalidate_caches
from importlib.util import cache_from_source
from itertools import dropwhile

from rhapsody.client.digest import is_users
from rhapsody.client.snapshot import Snapshots


class Modules:
    def __init__(self, snapshots: Snapshots, run_began: float) -> None:
        self.changes = 0
        """Whatever was taken from a module is outdated when this goes up."""
        self._snapshots = snapshots
        self._began = self._looked = round(run_began * 1e9)
        self._files: dict[str, tuple[str, int | None]] = {}
        """Each one's file, and that file's time if it is known to be the one that was imported."""
        self._imported = 0

    def prepare(self, folder: str) -> None:
        """Before an import."""
        if folder not in sys.path:
            sys.path.insert(0, folder)
        invalidate_caches()
        self.drop_changed()

    def drop_changed(self) -> None:
        """So that they are imported anew, as are all later ones, which may hold something of theirs."""
        self.note_new()
        if not (changed := {name for name, (file, known) in self._files.items() if _time_of(file) != known}):
            return
        for name in changed:
            with suppress(OSError):  # it would pass for current after an edit within the same second
                os.unlink(cache_from_source(self._files[name][0]))
        # A module takes its place in `sys.modules` when its import ends.
        for name in [*dropwhile(lambda name: name not in changed, sys.modules.copy()), *changed]:
            if self._files.pop(name, None):
                sys.modules.pop(name, None)
        self.changes, self._imported = self.changes + 1, len(sys.modules)

    def note_new(self) -> None:
        """After an import."""
        looked, self._looked = self._looked, time.time_ns()
        if len(sys.modules) == self._imported:
            return
        modules = sys.modules.copy()
        self._imported = len(modules)
        for name in modules.keys() - self._files.keys() - {"__main__"}:
            file = getattr(modules[name], "__dict__", {}).get("__file__")
            if isinstance(file, str) and file.endswith(".py") and is_users(name) and (written := _time_of(file)):
                self._files[name] = file, None if looked < written <= self._looked else written
                if self.changes or written > self._began:
                    self._snapshots.mark_reloaded(name)


def _time_of(file: str) -> int:
    with suppress(OSError):
        return os.stat(file).st_ctime_ns
    return 0
