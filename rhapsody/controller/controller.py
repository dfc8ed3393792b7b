"""The life of a run: its start, what arrives and when, and its end."""

import asyncio
import errno
import gc
import signal
import socket
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from rhapsody.client import failures
from rhapsody.controller.agents import Agents
from rhapsody.controller.allocation import Allocation
from rhapsody.controller.clients import Clients
from rhapsody.controller.clock import Clock
from rhapsody.controller.ending import Ending
from rhapsody.controller.mailbox import open_mailbox
from rhapsody.controller.members import Members
from rhapsody.controller.policies import load_policies, on_set_policy, sampling
from rhapsody.controller.posts import glance
from rhapsody.controller.recorder import Recorder
from rhapsody.controller.resume.gate import Gate
from rhapsody.controller.resume.intake import Intake
from rhapsody.controller.rounds import Rounds
from rhapsody.controller.warm_steps import WarmSteps
from rhapsody.core.core import Core
from rhapsody.core.leases import Lease
from rhapsody.core.services import Replica
from rhapsody.errors import RhapsodyError, SpecError
from rhapsody.journal import segments
from rhapsody.journal.earlier import Earlier
from rhapsody.messages import checkpoints, control, records, services, store, tasks
from rhapsody.messages.allocation import PROBES_PER_TIMEOUT
from rhapsody.messages.base import Message
from rhapsody.messages.values import Failure
from rhapsody.node import enforce, keeper, loop
from rhapsody.node.agent import Agent
from rhapsody.node.heartbeat import Heartbeat
from rhapsody.slurm.chain import tell_of_progress
from rhapsody.wire import flags, sockets
from rhapsody.wire.background import spawn
from rhapsody.wire.channel import Channel, Listener

if TYPE_CHECKING:
    from rhapsody.controller.checkpoints.coordinator import Coordinator

TICK_SECONDS = 0.1


class Controller:
    def __init__(self, launch: control.Launch, heartbeat: Heartbeat) -> None:
        self._launch, self._heartbeat = launch, heartbeat
        self._core: Core | None = None
        self._inbox: list[Message] = []
        self._gate: Gate | None = None

    async def run(self, script: socket.socket) -> None:
        self._loop = asyncio.get_running_loop()
        self._ended = loop.until_ended()
        self._loop.add_signal_handler(signal.SIGTERM, flags.put, self._launch.scratch, flags.SIGNALLED + "SIGTERM")
        self._script = Channel(script, self._on_arrival, lambda _: loop.end(self._ended, "the script was killed"))
        self._clients = Clients(self._script)
        self._ending = Ending(self._ended, self._script.send, self._is_flushing)
        try:
            earlier = Earlier()
            self._recorder = Recorder(Path(self._launch.run_dir), earlier.apply)
            spawn(self._start(earlier))
            self._finish(await self._ended)
        except Exception as error:
            cause = _cause_of(error)
            self._script.send(control.Aborted(Failure("unfit" if isinstance(error, SpecError) else "shutdown", cause)))
            if self._core and not isinstance(error, OSError):
                self._finish(cause)
        finally:
            self._core = None
            self._script.close(linger=10)

    async def _start(self, earlier: Earlier) -> None:
        policies = load_policies(self._launch)
        watchdog = policies.get("watch")
        self._allocation = allocation = Allocation(self._launch, watchdog.stall if watchdog else 0.0)
        place = allocation.place
        if allocation.others:
            allocation.ray.on_end = self._on_isolated
        self._clock = Clock(place.site.poll_seconds, self._post, self._script.send)
        enforce.adopt_run_environment(place)
        cores = len(allocation.nodes[place.head].cores) if place.head in allocation.nodes else 0
        # Even where this node has no cores to give, its agent runs the script's gateway.
        self._agent = agent = Agent(place, cores, allocation.ray, self._on_event)
        self._agents = Agents(place.head, agent.handle, self._on_node_lost, self._unless_cut_off)
        Listener.at(place, sockets.CONTROLLER, lambda sock: Channel(sock, self._on_arrival, self._on_close))
        spawn(self._agents.keep_probing(place.node_timeout / PROBES_PER_TIMEOUT))
        self._nodes = nodes = await allocation.bring_up(self._on_node_ended)
        most_steps = allocation.steps_for_tasks()
        if head := allocation.nodes.get(place.head):
            allocation.sensors[head.name] = await agent.sampler.start(head)
        core = Core(nodes, policies["order"], now := time.monotonic(), most_steps, policies["scale"], watchdog)
        core.metering.begin(allocation.sensors, place.site.rating, now)
        if "power" in policies:
            self._inbox += core.set_budget(policies["power"], now)
        self._core = core
        self._agents.send(sampling(core))
        self._members = Members(nodes, self._launch.store_memory)
        if most_steps:
            self._agents.handovers.warm_steps = WarmSteps(self._core.leases.steps, most_steps)
        open_mailbox(place, began := time.time())
        started = records.RunStarted(began, self._launch.script, nodes, self._launch.fresh)
        self._intake = intake = Intake(earlier, self._recorder, started, place, self._core.template_of)
        self._rounds = Rounds(self._core, self._recorder, intake, self._agents, self._clients)
        first_id = self._clients.posts.begin_after(earlier.last_posted)
        if intake.resumes:
            self._gate = Gate(intake.judge.plan_look, self._on_messages)
        self._round()
        for notice in allocation.notices:
            self._script.send(control.Notice(notice))
        self._script.send(control.Welcome(place, nodes, intake.resumes, first_id))
        gc.freeze()
        for tick in count():
            await asyncio.sleep(TICK_SECONDS)
            self._tick(tick)

    def _tick(self, tick: int) -> None:
        if self._core is None:
            return
        self._heartbeat.renew()
        self._inbox.append(control.Tick())
        if self._rounds.checkpoints:
            self._rounds.checkpoints.on_tick()
        if not self._ending.stop and (stop := self._clock.due(time.monotonic())):
            self._begin_to_stop(stop)
        self._round()
        progress = self._core.progress(time.monotonic())
        self._recorder.progressed(progress)
        self._recorder.services.placed(self._core.supervisor.replicas)
        if tick % 10 == 0:
            self._recorder.services.record_traffic(self._core.ledger.accounts)
        self._recorder.commit()
        if tick % 3 == 0:
            self._script.send(progress)
            if stall := self._stall():
                self._script.send(stall)

    def _stall(self) -> control.Stalled | None:
        core = self._core
        if core is None or not core.walltime.is_stalled():
            return None
        submitted = len(core.tasks.unfinished) + sum(core.tasks.finished.values())
        return control.Stalled(submitted, self._clock.left(time.monotonic()))

    def _begin_to_stop(self, stop: control.Stop) -> None:
        if holding := self._ending.on_stop(stop):
            self._post(holding)
            self._agents.send(holding)

    def _on_isolated(self) -> None:
        """Going on would leave the job's other nodes idle, and fail the tasks that need them."""
        cause = f"Ray has ended on {self._allocation.place.head}, which needs it to reach the other nodes"
        if self._core is None:
            raise RhapsodyError(cause)
        if not flags.job_signal(self._launch.scratch):  # or that is the cause
            self._begin_to_stop(replace(self._clock.at_signal("SIGTERM", time.monotonic()), cause=cause))

    def _unless_cut_off(self, then: Callable[[], None]) -> None:
        if self._ending.stop:  # no task fails any more
            then()
        else:
            self._allocation.unless_cut_off(then)

    def _on_node_ended(self, node: str, cause: str) -> None:
        if cause.endswith(keeper.TERMINATED):
            self._on_event(control.Signalled("SIGTERM"))
        self._agents.lose(node, cause)

    def _on_node_lost(self, lost: control.NodeLost) -> None:
        self._agent.look_for_signal()  # which may be the cause
        if not (self._ending.stop or sockets.is_listening(self._allocation.place, sockets.RELAY)):
            self._on_isolated()  # Ray's own end can be slower to show
        self._post(lost)
        if self._core:
            self._members.on_node_lost(lost.node)
            if self._rounds.checkpoints:
                self._rounds.checkpoints.on_node_lost(lost.node)
        if not self._ending.stop:
            self._script.send(control.Notice(f"lost node {lost.node}: {lost.cause}"))

    def _finish(self, cause: str) -> None:
        if self._core:
            progress = self._core.progress(time.monotonic())
            ended = records.RunEnded(progress, cause, self._ending.is_out_of_time, self._rounds.advance.was_made())
            self._recorder.services.record_traffic(())
            self._recorder.close(ended, self._clients.posts.unfinished)
            if ended.advanced:
                tell_of_progress()
            self._script.send(ended)

    def _on_arrival(self, channel: Channel, messages: list[Message]) -> None:
        (self._gate.on_messages if self._gate else self._on_messages)(channel, messages)

    def _on_messages(self, channel: Channel, messages: list[Message]) -> None:
        posts = self._clients.posts
        for message in messages:
            if type(message) is tasks.Submit:
                if channel is posts.server:
                    posts.on_submit(message)
                self._post(message)
            elif isinstance(message, control.TakeIds):
                first = posts.take_ids(message.count)
                if channel is posts.server:
                    self._recorder.reserve_ids(first + message.count - 1)
                channel.send(control.Reply(message.ticket, first))
            elif isinstance(message, control.TakeGlance) and self._core:
                self._round()
                posts.server, now = channel, time.monotonic()
                channel.send(glance(self._core, self._clock.until_stop(now), now))
                channel.send(control.Reply(message.ticket))
            elif isinstance(message, control.NodeUp):
                self._agents.add(message.node.name, channel)
                self._allocation.on_node_up(message)
            elif isinstance(message, control.Probe):
                self._agents.on_answer(channel, message)
            elif isinstance(message, control.ClaimIds):
                channel.send(control.Reply(message.ticket, self._clients.parents.claim_ids(channel)))
            elif isinstance(message, store.WatchMembers):
                self._members.watch(channel)
            elif isinstance(message, checkpoints.RankQuestion):
                self._checkpoints().on_question(channel, message)
            elif isinstance(message, control.SetPolicy) and self._core:
                reply = on_set_policy(message, self._core, self._post, time.monotonic())
                self._agents.send(sampling(self._core))
                self._round()
                channel.send(reply)
            elif isinstance(message, control.Question):
                self._clients.on_question(channel, message)
                self._post(message)
            else:
                self._on_event(message)

    def _checkpoints(self) -> "Coordinator":
        from rhapsody.controller.checkpoints.coordinator import Coordinator
        from rhapsody.controller.checkpoints.daemons import Daemons

        if self._rounds.checkpoints is None:
            assert self._core
            place, judge, on_commit = self._allocation.place, self._intake.judge, self._rounds.advance.on_checkpoint
            daemons = Daemons(place, self._nodes, self._members.lost)
            self._rounds.checkpoints = Coordinator(place, daemons, self._core, judge, self._post, on_commit)
        return self._rounds.checkpoints

    def _is_flushing(self) -> bool:
        return bool(self._core and self._rounds.checkpoints and self._rounds.checkpoints.is_flushing)

    def _on_close(self, channel: Channel) -> None:
        self._agents.on_close(channel)
        self._clients.parents.on_close(channel)
        if self._gate and channel is self._clients.posts.server:
            self._gate.drop(channel)  # its successor would not know of these posts, and take their retries as new

    def _on_event(self, event: Message) -> None:
        if isinstance(event, tasks.Vacated):
            self._agents.handovers.on_vacated(event.holder, event.node)
            return
        if isinstance(event, control.Aborted):
            loop.end(self._ended, event.failure.message)
            return
        if isinstance(event, control.Signalled):
            self._begin_to_stop(self._clock.at_signal(event.name, time.monotonic()))
            return
        if isinstance(event, control.Stalled):
            if not self._inbox and (stall := self._stall()) and stall.tasks == event.tasks:
                self._begin_to_stop(control.Stop("the remaining tasks do not fit in the job's walltime", 0.0, 0.0))
            return
        if isinstance(event, control.Goodbye):
            self._ending.on_goodbye(event)
        if others := self._other_nodes_of(event):
            self._agents.after_hearing_from(others, partial(self._post, event))
        else:
            self._post(event)

    def _other_nodes_of(self, event: Message) -> set[str] | None:
        """Ranks notice a dead node before we do, and their failure must not be taken for their own."""
        holder: Lease | Replica | None = None
        if isinstance(event, tasks.Report) and event.outcomes and event.outcomes[0].failure and self._core:
            holder = self._core.leases.by_id.get(event.lease)
        elif isinstance(event, services.ReplicaGone) and self._core:
            holder = self._core.supervisor.replicas.get(event.replica)
        return {slot.node for slot in holder.grant} - {holder.node} if holder else None

    def _post(self, event: Message) -> None:
        if not self._inbox:
            self._loop.call_soon(self._round)
        self._inbox.append(event)

    def _round(self) -> None:
        core = self._core
        if core is None or self._ended.done():
            return
        now = time.monotonic()
        events, self._inbox = self._inbox, []
        self._rounds.run(events, now)
        self._ending.after_round(core, now)


def _cause_of(error: Exception) -> str:
    """For the user. An error that nobody has foreseen also goes to the run's log in full."""
    if isinstance(error, RhapsodyError):
        return str(error)
    if isinstance(error, OSError) and segments.is_full(error):
        return f"{error.strerror}. Make room, and run it again to go on"
    with suppress(OSError):
        traceback.print_exception(error)
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return f"{failures.summary(error)}. Each busy core takes about 7, so raise the hard limit (ulimit -Hn)"
    return failures.summary(error)
