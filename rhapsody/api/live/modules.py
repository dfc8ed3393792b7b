"""The modules that requests name. A client may write or change one while the run is live."""

import os
import sys
from contextlib import suppress
from importlib import invalidate_caches, reload
from importlib.util import cache_from_source

from rhapsody.client import failures
from rhapsody.client.digest import is_users
from rhapsody.workflow.data import BadField


class Modules:
    def __init__(self) -> None:
        self._stamps: dict[str, tuple[str, object]] = {}

    def has_changed(self, module: str) -> bool:
        known = self._stamps.get(module)
        return known is not None and _stamp(known[0]) != known[1]

    def prepare(self, module: str, folder: str) -> None:
        """Before an import. Workers reload what they see reloaded here."""
        if folder not in sys.path:
            sys.path.insert(0, folder)
        invalidate_caches()
        if self.has_changed(module):
            with suppress(OSError):  # it would pass for current after an edit within the same second
                os.unlink(cache_from_source(self._stamps[module][0]))
            try:
                reload(sys.modules[module])
            except (Exception, SystemExit) as error:
                cause = f"{module!r} has changed, and cannot be imported any more: {failures.summary(error)}"
                raise BadField("function", f"{cause}. Correct its file") from None
            del self._stamps[module]

    def note(self, module: str) -> None:
        """After it."""
        if (file := getattr(sys.modules.get(module), "__file__", None)) and is_users(module):
            self._stamps.setdefault(module, (file, _stamp(file)))


def _stamp(file: str) -> object:
    with suppress(OSError):
        found = os.stat(file)
        return found.st_mtime_ns, found.st_size
    return None
