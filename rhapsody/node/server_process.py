"""One process of a service's command, on behalf of the replica's runner, which may be on another node."""

import asyncio
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from rhapsody.client import failures
from rhapsody.client.argv import missing_executable
from rhapsody.journal import segments
from rhapsody.messages.allocation import Place
from rhapsody.messages.evidence import NO_TASK
from rhapsody.messages.services import RankUp, ReplicaGone, StartRank, StopReplica
from rhapsody.messages.surroundings import surroundings_of
from rhapsody.messages.values import Failure
from rhapsody.node.child import Child
from rhapsody.node.enforce import slot_variables
from rhapsody.node.preparation import as_failure, in_background, mask_of, prepare
from rhapsody.wire import addresses, tokens
from rhapsody.wire.background import spawn
from rhapsody.wire.channel import Channel

_KEY_VARIABLES = ("RHAPSODY_SERVER_KEY", "VLLM_API_KEY", "LLAMA_API_KEY")


class ServerProcess:
    """It answers `RankUp`, and `ReplicaGone` when all that it started has ended."""

    def __init__(self, place: Place, sock: socket.socket) -> None:
        self._place = place
        self._runner = Channel(sock, self._on_messages, lambda _: self._stop())
        self._launching: asyncio.Task[None] | None = None
        self._child: Child | None = None

    def _on_messages(self, _: Channel, messages: list[StartRank | StopReplica]) -> None:
        for message in messages:
            if isinstance(message, StopReplica):
                self._stop()
                continue
            self._start = message
            name = f"{message.replica}.{message.rank}" if message.rank else message.replica
            self._log = segments.service_log(self._place.run_dir, message.plan.name, name)
            self._launching = spawn(self._launch(message))

    def _stop(self) -> None:
        if self._child:
            self._child.stop()
        elif self._launching and self._launching.cancel():
            self._end(Failure("unavailable", "was stopped"))

    async def _launch(self, start: StartRank) -> None:
        place, plan, here = self._place, start.plan, addresses.read(self._place.scratch)
        assert plan.server
        argv = [_filled(word, start.values) for word in plan.server.command]
        key = tokens.derive(here.secret, "server")
        env = os.environ | dict.fromkeys(_KEY_VARIABLES, key)
        env |= {tokens.VARIABLE: tokens.mint(here.secret, NO_TASK), "PWD": plan.workdir, "PYTHONUNBUFFERED": "1"}
        env |= {"RHAPSODY_RANK": start.values["rank"], "RHAPSODY_SIZE": start.values["size"]}
        env |= slot_variables(start.slot, [(name, _filled(value, start.values)) for name, value in plan.env])
        preparation = None
        if wanted := surroundings_of(plan):
            prepared = await in_background(lambda: prepare(wanted, place, argv[0]))
            if isinstance(prepared, Failure):
                self._end(prepared)
                return
            preparation, env = prepared, prepared.apply(env)
        env |= here.added_to(env)
        key = next((env[name] for name in _KEY_VARIABLES if env.get(name, key) != key), key)
        if not plan.container and (missing := missing_executable(argv[0], env.get("PATH"), plan.workdir)):
            self._end(missing)
            return
        if preparation:
            argv, env = preparation.command(argv, env, plan.workdir, mask_of(start.slot))
        try:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with self._log.open("ab") as log, _pinned(start.slot.cpus):
                self._child = Child(argv, self._on_exit, env=env, cwd=plan.workdir, stdout=log, stderr=log)
        except OSError as error:
            self._end(as_failure(error))
        else:
            self._runner.send(RankUp(self._child.process.pid, key))

    def _on_exit(self, returncode: int) -> None:
        rank = f" in rank {self._start.rank}" if self._start.plan.shape.ranks else ""
        self._end(failures.ended(returncode, f"on {self._place.node}{rank}"))

    def _end(self, failure: Failure) -> None:
        failure.detail = failure.detail or segments.end_of_log(self._log)
        self._runner.send(ReplicaGone(self._start.replica, failure))


def _filled(text: str, values: dict[str, str]) -> str:
    """Other braces, such as those of JSON or of a shell's `${port}`, stay."""
    return re.sub(r"(?<!\$)\{(\w+)\}", lambda match: values.get(match[1], match[0]), text)


@contextmanager
def _pinned(cpus: tuple[int, ...]) -> Iterator[None]:
    """A child inherits the affinity of the thread that starts it."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus or own)
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)
