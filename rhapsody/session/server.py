"""The API's server, as the script holds it. One that dies or freezes is replaced."""

import os
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple

from rhapsody.client import failures, pickling
from rhapsody.errors import RhapsodyError, SpecError
from rhapsody.journal import RUN_LOG, access, segments
from rhapsody.messages.allocation import Place
from rhapsody.session.process import child_environment

SILENCE_SECONDS = 120
_MOST_DEATHS, _DEATHS_COUNT_SECONDS = 3, 600.0
_PARTING_SECONDS = 3.0


class Prepared(NamedTuple):
    """In place of the dict for `serve`, from a file that has been checked."""

    serving: object
    folder: Path


class Server:
    """The two tell each other `(word, value)`. api/__main__.py has the other side."""

    def __init__(self, run_dir: Path, serve: object, say: Callable[[str], None]) -> None:
        """The process starts at once, so that its imports overlap with the controller's start."""
        if not (serve is True or isinstance(serve, dict | Prepared)):
            raise SpecError(f"serve takes True, or a dict such as {{'idle': '10 min'}}, not {serve!r:.80}")
        try:
            self._settings = pickling.dumps(serve)
        except Exception as error:
            raise SpecError(f"serve cannot be pickled: {failures.summary(error)}") from error
        self.url = self.unseen_failure = ""
        self.idle_limit: float | None = None
        self._folder = str(serve.folder) if isinstance(serve, Prepared) else os.getcwd()
        self._path = [self._folder, *map(os.path.abspath, sys.path)]
        self._run_dir, self._say = run_dir, say
        self._refusal: RhapsodyError | None = None
        self._cause = ""
        self._wishes: list[str] = []
        self._lock = threading.Lock()
        self._is_closing = self._is_done = False
        self._opened, self._over, self._drained = threading.Event(), threading.Event(), threading.Event()
        self._spawn()

    def open(self, place: Place) -> None:
        self._place = place
        threading.Thread(target=self._supervise, name="rhapsody server", daemon=True).start()
        self._opened.wait()
        if not self.url:
            raise self._refusal or RhapsodyError("the run has ended before its API was up")
        self._say(f"serving at {self.url}, with the tokens in {access.access_path(self._run_dir)}")
        if "SLURM_JOB_ID" in os.environ:
            tunnel = f"ssh -J LOGIN_NODE -L 8000:{self.url.removeprefix('http://')} {socket.gethostname()}"
            self._say(f"for the dashboard at http://localhost:8000 on your own machine: {tunnel}")

    def wait(self) -> str:
        """Until a client shuts the run down or it is idle, which it gives as the cause, or until the run ends."""
        self._wish("watch")
        self._over.wait()
        self._raise_refusal()
        return self._cause

    def drain(self) -> bool:
        """Until no posted task is left. From then on, none is taken. False if the run was cut short before that."""
        self._wish("drain")
        self._drained.wait()
        self._raise_refusal()
        return self._is_done

    def close(self) -> None:
        self._is_closing = True
        if self.url:
            self._wish("end")
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_PARTING_SECONDS)
        self._process.kill()
        self._process.wait()
        access.withdraw(self._run_dir, self.url)

    def _raise_refusal(self) -> None:
        if refusal := self._refusal:
            self._refusal, self._is_done = None, True
            raise refusal

    def _spawn(self) -> None:
        self._pipe, theirs = Pipe()
        with theirs, (self._run_dir / RUN_LOG).open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "rhapsody.api", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=child_environment(),
                cwd=self._folder,
                start_new_session=True,
            )

    def _wish(self, word: str) -> None:
        with self._lock, suppress(OSError):
            self._wishes.append(word)
            self._pipe.send((word, None))

    def _supervise(self) -> None:
        deaths: list[float] = []
        while True:
            with self._lock, suppress(OSError):
                self._pipe.send((self._place, self._path, self._settings, self.url))
                for word in self._wishes:
                    self._pipe.send((word, None))
            if self._listen(self._pipe) or self._is_closing:
                break
            self._process.kill()
            self._process.wait()
            now = time.monotonic()
            deaths = [*(death for death in deaths if now - death < _DEATHS_COUNT_SECONDS), now]
            if not self.url or len(deaths) > _MOST_DEATHS:
                log = segments.end_of_log(self._run_dir / RUN_LOG)
                self._refusal = RhapsodyError(
                    f"the API's server keeps dying, so posted tasks wait for a next run\n{log}"
                )
                break
            self._say("the API's server has died or frozen, and is started again")
            with self._lock:
                self._pipe.close()
                self._spawn()
        for event in (self._opened, self._over, self._drained):
            event.set()

    def _listen(self, pipe: "Connection[Any, Any]") -> bool:
        """Tells whether the server has ended in good order."""
        silent = 0  # counted in waits, so that a suspended job is not taken for a frozen server
        with suppress(EOFError, OSError):
            while silent < SILENCE_SECONDS:
                if not pipe.poll(1):
                    silent += 1
                    continue
                silent, (word, value) = 0, pipe.recv()
                if word == "open":
                    self.url = value
                    self._opened.set()
                elif word == "now":
                    self._is_done = True
                elif word == "say":
                    self._say(value)
                elif word == "idle":
                    self.idle_limit = float(value)
                elif word == "over":
                    self._cause, self.idle_limit = self._cause or value, None
                    self._wish("close")
                    self._over.set()
                elif word == "drained":
                    self.unseen_failure, self._is_done = value, True
                    self._drained.set()
                elif word in ("refused", "ended"):
                    self._refusal = SpecError(value) if value else None
                    return True
        return False
