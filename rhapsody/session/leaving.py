"""How a script whose run is out of time comes to exit with 75, whatever it is doing."""

import ctypes
import os
import sys
import threading
from contextlib import suppress
from functools import cache
from typing import Any

from rhapsody.errors import TaskFailed
from rhapsody.session import signals

OUT_OF_TIME = 75


def is_walltime(error: BaseException | None) -> bool:
    return isinstance(error, TaskFailed) and error.reason == "walltime"


def exit_unless(left: threading.Event, seconds: float) -> None:
    """The script gets a moment to deal with its failed futures and to leave its block."""

    def insist() -> None:
        if left.wait(seconds):
            return
        if signals.interrupt_main(SystemExit(OUT_OF_TIME)) and left.wait(max(seconds, 1.0)):
            return
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()
        os._exit(OUT_OF_TIME)

    threading.Thread(target=insist, name="rhapsody exit", daemon=True).start()


@cache
def hide_tracebacks() -> None:
    """For a failure that no `with` block turns into an exit."""
    in_main, in_thread = sys.excepthook, threading.excepthook

    def main_hook(kind: type[BaseException], error: BaseException, traceback: Any) -> None:
        if not is_walltime(error):
            in_main(kind, error, traceback)

    sys.excepthook = main_hook
    threading.excepthook = lambda raised: None if is_walltime(raised.exc_value) else in_thread(raised)


@cache
def fix_exit_code() -> None:
    """`SystemExit` sets no code from another thread or at exit. C's exit handlers run after all of Python's."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(OUT_OF_TIME), None)
    libc["__cxa_atexit"](libc.fflush, None, None)
