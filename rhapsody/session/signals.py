"""The script's SIGUSR1 and SIGTERM, while it has a session open."""

import faulthandler
import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGUSR1, signal.SIGTERM)

_listeners: list[Callable[[str], None]] = []
_replaced: dict[int, Any] = {}
"""The handlers that were there before ours."""
_tapped: dict[int, int] = {}
"""The pipe that each signal is noted in, where no handler could be set."""
_tapping = threading.RLock()
_interruptions: list[BaseException] = []


def listen(listener: Callable[[str], None]) -> None:
    """`listener` gets the signal's name. It may be called inside a handler, so it must take no lock."""
    _listeners.append(listener)
    for signum in _SIGNALS:
        theirs = signal.getsignal(signum)
        if theirs is _on_signal or signum in _tapped or theirs in (None, signal.SIG_IGN):
            continue
        if threading.current_thread() is threading.main_thread():
            _replaced[signum] = signal.signal(signum, _on_signal)
        else:
            with _tapping:
                if signum not in _tapped:
                    _tap(signum, chain=callable(theirs))


def tap_new_handlers() -> None:
    """A handler that the script sets inside its block replaces ours, and the run must still hear of the signal."""
    with _tapping:
        for signum in _SIGNALS if _listeners else ():
            if callable(theirs := signal.getsignal(signum)) and theirs is not _on_signal and signum not in _tapped:
                _tap(signum, chain=True)


def stop_listening(listener: Callable[[str], None]) -> None:
    if listener in _listeners:
        _listeners.remove(listener)
    with _tapping:
        if not _listeners:
            _restore()


def interrupt_main(error: BaseException) -> bool:
    """Raises it in the main thread, even out of a blocking call. Tells whether one of our handlers is there for it."""
    for signum in _SIGNALS:
        if signal.getsignal(signum) is _on_signal:
            _interruptions[:] = [error]
            signal.pthread_kill(threading.main_thread().ident or 0, signum)
            return True
    return False


def _on_signal(signum: int, frame: FrameType | None) -> None:
    if _interruptions:
        raise _interruptions.pop()
    theirs = _replaced.get(signum, signal.SIG_DFL)
    if _listeners:
        _announce(signum)
    elif not callable(theirs) and signal.getsignal(signum) is _on_signal:
        # The last session was closed on another thread, which could not put this back.
        signal.signal(signum, signal.SIG_DFL)
        signal.raise_signal(signum)
    if callable(theirs):
        theirs(signum, frame)


def _announce(signum: int) -> None:
    for listener in _listeners.copy():
        listener(signal.Signals(signum).name)


def _tap(signum: int, chain: bool) -> None:
    """Only the main thread may set a handler, but any may have `faulthandler` write to a pipe at a signal."""

    def read() -> None:
        while os.read(reading, 1 << 16):
            _announce(signum)
        os.close(reading)

    reading, _tapped[signum] = os.pipe()
    faulthandler.register(signum, _tapped[signum], all_threads=False, chain=chain)
    threading.Thread(target=read, name="rhapsody signals", daemon=True).start()


def _restore() -> None:
    in_main = threading.current_thread() is threading.main_thread()
    while _tapped:
        signum, writing = _tapped.popitem()
        faulthandler.unregister(signum)
        os.close(writing)
        if in_main and (theirs := signal.getsignal(signum)) is not None:
            signal.signal(signum, theirs)  # which may be newer than what faulthandler has put back
    for signum, theirs in _replaced.items() if in_main else ():
        if signal.getsignal(signum) is _on_signal:
            signal.signal(signum, theirs)


def _forget_in_forked_child() -> None:
    global _tapping
    _tapping = threading.RLock()
    _listeners.clear()
    _restore()


os.register_at_fork(after_in_child=_forget_in_forked_child)
