"""Carries out the controller's commands on one node."""

import asyncio
import socket
from collections.abc import Callable, Hashable

from rhapsody import plugins
from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.control import Heeding, LostNodes, Probe, Signalled, Stop
from rhapsody.messages.plugins import ReplicaRunner, Runner
from rhapsody.messages.power import Sample
from rhapsody.messages.services import Apply, ReplicaGone, Routes, StartReplica, StopReplica
from rhapsody.messages.tasks import Evict, Interrupt, Kill, Outcome, Recall, Report, Run, Vacate, Vacated
from rhapsody.messages.watch import Examine
from rhapsody.node.daemons import RayDaemon
from rhapsody.node.endpoints import Endpoints
from rhapsody.node.idle_runners import EXIT_SECONDS, IdleRunners
from rhapsody.node.interrupts import Interrupts
from rhapsody.node.plugin_guard import runtime_named
from rhapsody.node.pool_hubs import PoolHubs
from rhapsody.node.sensors.sampler import Sampler
from rhapsody.wire import flags, sockets
from rhapsody.wire.background import spawn
from rhapsody.wire.channel import Listener

_LOOK_SECONDS = 0.1


def flavour_of(run: Run) -> Hashable:
    """A runner that had a whole GPU may keep more memory on it than a fraction's share."""
    runtime = runtime_named(run.template.runtime)
    return runtime, runtime.flavour(run), run.template.shape.gpu_units


class _Tenancy:
    """A runner's time with one lease."""

    __slots__ = ("flavour", "grant", "lease", "reusable", "unreported")

    def __init__(self, run: Run, flavour: Hashable) -> None:
        self.lease, self.grant, self.flavour = run.lease, () if run.replica else run.grant, flavour
        self.unreported = 0
        self.reusable = True


class Agent:
    def __init__(self, place: Place, cores: int, ray: RayDaemon, tell: Callable[[Message], None]) -> None:
        self.place = place
        self._tell = tell
        self.ray = ray
        self.pools = PoolHubs(place, ray, tell)
        self._endpoints = Endpoints(place, ray)
        Listener.at(place, sockets.RANKS, self._host_rank)
        self._idle = IdleRunners(place.node, most_processes=2 * cores + 4)
        self._runners: dict[int, Runner] = {}
        self._tenancies: dict[Runner, _Tenancy] = {}
        self.replicas: dict[int, ReplicaRunner] = {}
        self.sampler = Sampler(place.node, tell)
        self._interrupts = Interrupts(place.scratch, self._runners.get)
        self._signal: str | None = None
        asyncio.get_running_loop().call_soon(self._watch_flags)
        if place.pulse_seconds:
            from rhapsody.node.pulses import PulseReader

            self._pulses = PulseReader(place, tell)
            spawn(self._pulses.report())

    def handle(self, command: Message) -> None:
        """A command about a lease or replica that is no longer here has crossed with the report of its end."""
        match command:
            case Run() if command.replica and command.replica not in self.replicas:
                self._tell(Report(command.lease, [], [attempt.task for attempt in command.attempts]))
            case Run():
                runner = self._runners.get(command.lease) or self._engage(command)
                self._tenancies[runner].unreported += len(command.attempts)
                runner.run(command)
            case Recall() if command.lease in self._runners:
                self._runners[command.lease].recall()
            case Kill() if command.lease in self._runners:
                self._runners[command.lease].kill(command.task)
            case Interrupt():
                self._interrupts.handle(command)
            case Sample():
                self.sampler.seconds = command.seconds
            case Vacate():
                vacated = self._idle.vacate(command.grant, command.run and flavour_of(command.run))
                vacated.add_done_callback(lambda _: self._tell(Vacated(command.holder, self.place.node)))
            case Evict():
                spawn(self._answer_after(self._idle.evict(flavour_of(command.run)), command.holder))
            case StartReplica():
                self.replicas[command.replica] = plugins.load("runtimes", command.plan.runtime)(self, command)
            case Apply() if command.replica in self.replicas:
                self.replicas[command.replica].apply(command)
            case StopReplica() if command.replica in self.replicas:
                self.replicas[command.replica].stop()
            case Routes():
                self._endpoints.on_routes(command)
                self.pools.publish(command)
            case Stop():
                flags.put(self.place.scratch, flags.STOPPING)
            case LostNodes():
                for node in command.nodes:
                    flags.put(self.place.scratch, flags.LOST + node)
            case Examine():
                spawn(self._pulses.examine(command))
            case Probe() if command.serial:
                self._tell(command)

    def report(self, runner: Runner, outcomes: list[Outcome], returned: list[int]) -> None:
        if outcomes and outcomes[-1].failure:
            self.look_for_signal()  # which may be the cause
        tenancy = self._tenancies[runner]
        tenancy.unreported -= len(outcomes) + len(returned)
        if not tenancy.unreported:
            del self._tenancies[runner], self._runners[tenancy.lease]
            self._interrupts.resume(tenancy.lease)  # its last report may have crossed with the order to pause
            if tenancy.reusable:
                self._idle.put(runner, tenancy.flavour, tenancy.grant)
            else:
                self._idle.retire(runner, tenancy.grant)
        self._tell(Report(tenancy.lease, outcomes, returned))

    def gone(self, runner: Runner) -> None:
        self._idle.retire(runner)
        if runner in self._tenancies:
            self._tenancies[runner].reusable = False

    def tell(self, message: Message) -> None:
        if isinstance(message, ReplicaGone):
            del self.replicas[message.replica]
            self.look_for_signal()
        self._tell(message)

    def look_for_signal(self) -> None:
        if (name := flags.job_signal(self.place.scratch)) and name != self._signal:
            self._signal = name
            self._tell(Signalled(name))

    async def start_ray(self) -> str:
        return await self.ray.start()

    async def _answer_after(self, exited: "asyncio.Future[None] | None", holder: tuple[str, int]) -> None:
        if exited:
            await asyncio.wait([exited], timeout=EXIT_SECONDS)
        self._tell(Vacated(holder, self.place.node))

    def _host_rank(self, sock: socket.socket) -> None:
        from rhapsody.node.server_process import ServerProcess

        ServerProcess(self.place, sock)

    def _watch_flags(self) -> None:
        asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._watch_flags)
        self.look_for_signal()
        if attempts := flags.take_heeding(self.place.scratch):
            self._tell(Heeding(attempts))

    def _engage(self, run: Run) -> Runner:
        flavour = flavour_of(run)
        runner = self._idle.take(flavour, run.grant)
        if runner is None:
            runner = runtime_named(run.template.runtime)(self, run)
        self._runners[run.lease] = runner
        self._tenancies[runner] = _Tenancy(run, flavour)
        return runner
