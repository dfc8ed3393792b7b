"""The agent's side of a model's replica, which is a Ray actor, or in surroundings of its own a plain process."""

import asyncio
import os
import socket
from contextlib import suppress
from functools import partial

import psutil
from msgspec import json

from rhapsody.client import failures
from rhapsody.errors import RhapsodyError
from rhapsody.journal import segments
from rhapsody.messages.plugins import Host
from rhapsody.messages.services import (
    Applied,
    Apply,
    ReplicaGone,
    ReplicaLoaded,
    ReplicaUp,
    SpawnActor,
    StartReplica,
    StopReplica,
)
from rhapsody.messages.surroundings import Surroundings, surroundings_of
from rhapsody.messages.values import Failure
from rhapsody.node import family
from rhapsody.node.child import Child, python
from rhapsody.node.enforce import slot_variables
from rhapsody.node.preparation import as_failure, in_background, mask_of, prepare
from rhapsody.runtimes.runner import START_SECONDS
from rhapsody.serving.replica import DRAIN_SECONDS
from rhapsody.wire import sockets
from rhapsody.wire.background import spawn
from rhapsody.wire.channel import Channel, Listener

_RAY_TRIES = 4
_RAY_PAUSE_SECONDS = 1.5


class RayReplica:
    def __init__(self, host: Host, start: StartReplica) -> None:
        self._host, self._start = host, start
        self._log = segments.service_log(host.place.run_dir, start.plan.name, start.replica)
        self._listener = Listener.at(host.place, f"{sockets.replica_socket(start.replica)}-agent", self._accept)
        self._ray: Channel | None = None
        self._replica: Channel | None = None
        self._process: psutil.Process | None = None
        self._loaded = self._ending = False
        self._timer: asyncio.TimerHandle | None = None
        self._child: Child | None = None
        self._exited = asyncio.Event()
        self._arguments = [json.encode(host.place).decode(), str(start.replica)]
        wanted = surroundings_of(start.plan)
        self._launching = spawn(self._launch_in(wanted) if wanted else self._launch())

    def apply(self, apply: Apply) -> None:
        if self._replica:
            self._replica.send(apply)

    def stop(self) -> None:
        stopped = Failure("unavailable", "was stopped")
        if self._loaded and self._replica:
            self._replica.send(StopReplica(self._host.place.node, self._start.replica))
            self._end_in(DRAIN_SECONDS, stopped)
        else:
            self._end(stopped)

    async def _launch_in(self, wanted: Surroundings) -> None:
        """An actor is born in Ray's own Python, too late for a library path and outside any container."""
        place, slot = self._host.place, self._start.grant[0]
        preparation = await in_background(lambda: prepare(wanted, place))
        if isinstance(preparation, Failure):
            self._end(preparation)
            return
        self._end_in(START_SECONDS, Failure("timeout", f"did not start within {START_SECONDS} s"))
        env = preparation.apply(os.environ | slot_variables(slot, wanted.env))
        argv = python("rhapsody.runtimes.replica_main", *self._arguments)
        argv, env = preparation.command(argv, env, gpu_mask=mask_of(slot))
        try:
            self._log.parent.mkdir(parents=True, exist_ok=True)
            with self._log.open("ab") as log:
                self._child = Child(argv, self._on_exit, env=env, cwd="/", stdout=log, stderr=log)
        except OSError as error:
            self._end(as_failure(error))

    def _on_exit(self, returncode: int) -> None:
        self._exited.set()
        if not self._replica:
            ended = failures.ended(returncode, f"on {self._host.place.node}")
            self._end(Failure("launch", f"could not start: its process {ended.message}"))

    async def _launch(self) -> None:
        """Ray may have died a moment ago, which is not the model's fault. The agent then starts it again."""
        place = self._host.place
        self._end_in(START_SECONDS, Failure("timeout", f"got no process from Ray within {START_SECONDS} s"))
        env = slot_variables(self._start.grant[0], self._start.plan.env)
        cause = "Ray's process for it ended at once"
        for _ in range(_RAY_TRIES):
            try:
                await self._host.start_ray()
            except RhapsodyError as error:
                cause = str(error)
                break
            actor_ended = asyncio.Event()
            sock = sockets.dial(place, place.node, sockets.RAY)
            self._ray = Channel(sock, lambda *_: None, partial(_set, actor_ended))
            self._ray.send(SpawnActor("rhapsody.runtimes.replica_main:main", self._arguments, env))
            await actor_ended.wait()
            if self._replica:
                self._on_death(self._replica)
                return
            await asyncio.sleep(_RAY_PAUSE_SECONDS)
        self._end(Failure("launch", f"could not start: {cause}", segments.end_of_log(segments.run_log(place.run_dir))))

    def _accept(self, sock: socket.socket) -> None:
        self._listener.close()
        self._replica = Channel(sock, self._on_messages, self._on_death)
        self._replica.send(self._start)

    def _on_messages(self, _: Channel, messages: list[ReplicaUp | ReplicaLoaded | Applied | ReplicaGone]) -> None:
        for message in messages:
            if isinstance(message, ReplicaUp):
                with suppress(psutil.Error):
                    self._process = psutil.Process(message.pid)
                seconds = self._start.plan.start_timeout
                late = f"was not ready on {self._host.place.node} within its start_timeout of {seconds:g} s"
                self._end_in(seconds, Failure("timeout", late))
            elif isinstance(message, ReplicaGone):
                self._end(message.failure)
            elif not self._ending:
                if isinstance(message, ReplicaLoaded):
                    self._loaded = True
                    self._cancel_timer()
                self._host.tell(message)

    def _on_death(self, _: Channel) -> None:
        if self._replica:
            self._replica.drain()
        self._end(Failure("signal", f"died on {self._host.place.node}"))

    def _end_in(self, seconds: float, failure: Failure) -> None:
        self._cancel_timer()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._end, failure)

    def _cancel_timer(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _end(self, failure: Failure) -> None:
        if not self._ending:
            self._ending = True
            self._cancel_timer()
            self._launching.cancel()
            self._listener.close()
            spawn(self._clear_away(failure))

    async def _clear_away(self, failure: Failure) -> None:
        # Ray collects the process, not we, so by now its id may be another's.
        if self._process and (self._process.is_running() or not psutil.pid_exists(self._process.pid)):
            await asyncio.to_thread(family.end_family, self._process.pid, grace=0)
        if self._child:
            self._child.stop()
            await self._exited.wait()
        for channel in filter(None, (self._ray, self._replica)):
            channel.close()
        sockets.remove(self._host.place, sockets.replica_socket(self._start.replica))
        failure.detail = failure.detail or segments.end_of_log(self._log)
        self._host.tell(ReplicaGone(self._start.replica, failure))


def _set(event: asyncio.Event, _: Channel) -> None:
    event.set()
