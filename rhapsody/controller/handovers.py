"""Holds back a GPU's next holder until the idle processes of its last ones, and so their memory, are gone.

It is done here because an idle gang belongs to the agent of its first node, wherever its GPUs are.
Under a site's cap, the next holder of a Slurm step waits for an idle gang's end in the same way.
"""

from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from rhapsody.controller.warm_steps import WarmSteps
from rhapsody.messages.allocation import GPU_UNITS, Grant, gpus_of
from rhapsody.messages.base import Message
from rhapsody.messages.services import Apply, StartReplica, StopReplica
from rhapsody.messages.tasks import Evict, Kill, Recall, Run, Vacate

Holder = tuple[str, int]


@dataclass
class _Handover:
    node: str
    commands: list[Message]
    unanswered: list[str]


class Handovers:
    def __init__(self, deliver: Callable[[str, Message], None]) -> None:
        self._deliver = deliver
        self.warm_steps: WarmSteps | None = None
        self._agents: dict[tuple[str, str], set[str]] = {}
        """For each GPU, the nodes whose agents may have a runner on it."""
        self._last: dict[tuple[str, str], Holder] = {}
        self._open: dict[Holder, _Handover] = {}
        self._lost: set[str] = set()

    def holds_back(self, command: Message) -> bool:
        """If so, the command is delivered later, in order with the others of its lease or replica."""
        if self._open and (holder := _holder(command)) in self._open:
            self._open[holder].commands.append(command)
            return True
        if isinstance(command, Run) and not command.replica and (command.grant[0].gpus or self.warm_steps):
            requests = self._for_gpus(command, command.grant, command.template.shape.gpu_units)
            return self._begin(command, command.grant[0].node, requests + self._for_a_step(command))
        if isinstance(command, StartReplica) and command.grant[0].gpus:
            requests = self._for_gpus(command, command.grant, command.plan.shape.gpu_units)
            return self._begin(command, command.grant[0].node, requests)
        return False

    def on_vacated(self, holder: Holder, node: str) -> None:
        if (handover := self._open.get(holder)) and node in handover.unanswered:
            handover.unanswered.remove(node)
            if not handover.unanswered:
                for command in self._open.pop(holder).commands:
                    self._deliver(handover.node, command)

    def on_node_lost(self, node: str) -> None:
        self._lost.add(node)
        for holder, handover in list(self._open.items()):
            while node in handover.unanswered:
                self.on_vacated(holder, node)

    def _begin(self, command: Run | StartReplica, node: str, requests: list[tuple[str, Message]]) -> bool:
        if asked := [(agent, request) for agent, request in requests if agent not in self._lost]:
            self._open[_holder(command)] = _Handover(node, [command], [agent for agent, _ in asked])
            for agent, request in asked:
                self._deliver(agent, request)
        return bool(asked)

    def _for_gpus(self, command: Run | StartReplica, grant: Grant, gpu_units: int) -> list[tuple[str, Message]]:
        holder, node = _holder(command), grant[0].node
        asked: set[str] = set()
        for gpu in gpus_of(grant):
            if self._last.get(gpu) != holder:
                agents = self._agents.get(gpu, set())
                asked |= agents
                self._agents[gpu] = {node} if gpu_units >= GPU_UNITS else agents | {node}
                self._last[gpu] = holder
        spared = replace(command, attempts=[]) if asked and isinstance(command, Run) else None
        return [(agent, Vacate(holder, grant, spared)) for agent in asked]

    def _for_a_step(self, run: Run) -> list[tuple[str, Message]]:
        idle = self.warm_steps.make_room(run) if self.warm_steps else None
        return [(idle.grant[0].node, Evict(_holder(run), idle))] if idle else []


def _holder(command: Message) -> Holder:
    if isinstance(command, Run | Recall | Kill):
        return "lease", command.lease
    if isinstance(command, StartReplica | Apply | StopReplica):
        return "replica", command.replica
    return "", 0
