"""A process of a pool's engine, with its log and its folders."""

import asyncio
import os
import shutil
import socket
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from rhapsody.client import failures
from rhapsody.journal import segments
from rhapsody.messages.services import StartEngine
from rhapsody.messages.surroundings import Surroundings, surroundings_of
from rhapsody.messages.values import Failure
from rhapsody.node.child import Child, python
from rhapsody.node.preparation import in_background, mask_of, prepare
from rhapsody.wire.background import spawn
from rhapsody.wire.channel import Channel

_serials = count(1)


class EngineProcess:
    """`on_exit` is told how it ended, once its descendants and its folders are gone too."""

    def __init__(
        self,
        start: StartEngine,
        env: dict[str, str],
        log: Path,
        on_message: Callable[[Any], None],
        on_exit: Callable[[Failure], None],
    ) -> None:
        self._node, self._log, self._on_exit = start.place.node, log, on_exit
        self._folders: list[str] = []
        self._child: Child | None = None
        self.has_hung_up = False
        ours, theirs = socket.socketpair()
        self.channel = Channel(ours, lambda _, messages: list(map(on_message, messages)), self._on_hang_up)
        self._preparing: asyncio.Task[None] | None = None
        argv = python("rhapsody.runtimes.engines.main", theirs.fileno())
        if wanted := surroundings_of(start.plan):
            self._preparing = spawn(self._start_in(wanted, start, argv, env, theirs))
            self._preparing.add_done_callback(lambda _: theirs.close())
        else:
            self._start(start, argv, env, theirs)

    def stop(self) -> None:
        if self._child:
            self._child.stop()
        elif self._preparing and self._preparing.cancel():
            self._preparing = None
            spawn(self._clear_away(Failure("unavailable", "was stopped")))

    async def _start_in(
        self, wanted: Surroundings, start: StartEngine, argv: list[str], env: dict[str, str], theirs: socket.socket
    ) -> None:
        preparation = await in_background(lambda: prepare(wanted, start.place))
        if isinstance(preparation, Failure):
            spawn(self._clear_away(preparation))
            return
        # Ray's settings keep the pool closed to others, so setup cannot change them.
        env = preparation.apply(env) | {name: value for name, value in env.items() if name.startswith("RAY_")}
        self._start(start, *preparation.command(argv, env, gpu_mask=mask_of(start.slot)), theirs)

    def _start(self, start: StartEngine, argv: list[str], env: dict[str, str], theirs: socket.socket) -> None:
        log = self._log
        try:
            name = f"e{next(_serials)}"
            for parent in (start.place.scratch, _disk(start.place.scratch)):
                self._folders.append(os.path.join(parent, name))
                os.mkdir(self._folders[-1])
            log.parent.mkdir(parents=True, exist_ok=True)
            with log.open("ab") as file:
                options = {"env": env, "stdout": file, "stderr": file, "cwd": "/", "pass_fds": [theirs.fileno()]}
                self._child = Child(argv, self._on_returncode, **options)
            self.channel.send(replace(start, folder=self._folders[0], disk=self._folders[1]))
        except OSError as error:
            failure = Failure("launch", f"could not start on {self._node}: {failures.summary(error)}")
            spawn(self._clear_away(failure))
        theirs.close()

    def _on_hang_up(self, _: Channel) -> None:
        self.has_hung_up = True

    def _on_returncode(self, returncode: int) -> None:
        self.channel.drain()
        spawn(self._clear_away(failures.ended(returncode, f"on {self._node}")))

    async def _clear_away(self, failure: Failure) -> None:
        self.channel.close()
        for folder in self._folders:
            await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)
        self._on_exit(replace(failure, detail=failure.detail or segments.end_of_log(self._log)))


def _disk(scratch: str) -> str:
    """The scratch folder is in memory. The keeper follows this link when it clears up."""
    import tempfile

    link = os.path.join(scratch, "disk")
    if not os.path.islink(link):
        os.symlink(tempfile.mkdtemp(prefix="rhapsody-spill-"), link)
    return os.readlink(link)
