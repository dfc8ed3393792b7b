"""Answers the ranks, refuses old attempts, and sees each task's last step to storage."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import msgpack

from rhapsody.checkpoint.folder import Origin
from rhapsody.client.keys import readable_name
from rhapsody.controller.checkpoints.levels import Levels
from rhapsody.controller.checkpoints.nodes import Nodes
from rhapsody.controller.checkpoints.opening import take_up
from rhapsody.controller.checkpoints.restoring import Restoring, StepLost
from rhapsody.controller.checkpoints.saving import Saving
from rhapsody.controller.resume.judge import Judge
from rhapsody.core.core import Core
from rhapsody.core.states import TaskState
from rhapsody.errors import RhapsodyError, SpecError
from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.checkpoints import AwaitDurable, PartSaved, RankQuestion, ReserveBuffer
from rhapsody.messages.control import Notice, Reply
from rhapsody.messages.evidence import Evidence
from rhapsody.messages.tasks import Outcome
from rhapsody.messages.values import Failure
from rhapsody.messages.watch import CheckpointWaits, Condemn
from rhapsody.specs.units import format_duration
from rhapsody.wire.background import spawn
from rhapsody.wire.channel import Channel

_MOMENT, _LONG_FOR_PEERS, _LONG_FOR_STORAGE = 0.1, 10.0, 120.0
_NO_EVIDENCE = msgpack.encode(Evidence())


@dataclass(eq=False)
class _Account:
    levels: Levels
    opened: "asyncio.Task[str]"
    """Gives why its folder cannot be used, if so."""
    closed: asyncio.Event = field(default_factory=asyncio.Event)
    attempt: int = 0
    saving: Saving | None = None
    restoring: Restoring | None = None
    has_restored: bool = False
    asked: dict[int, float] = field(default_factory=dict)
    """When each rank has asked that still lacks its answer."""
    has_said_why: bool = False

    def end_attempt(self) -> None:
        if self.saving:
            self.saving.end()
        self.saving = self.restoring = None


class Desk:
    def __init__(
        self,
        place: Place,
        nodes: Nodes,
        core: Core,
        judge: Judge,
        post: Callable[[Message], None],
        on_commit: Callable[[int], None],
    ) -> None:
        self._place, self._nodes, self._core, self._judge = place, nodes, core, judge
        self._post, self._on_commit = post, on_commit
        self._accounts: dict[int, _Account] = {}
        self._by_name: dict[str, _Account] = {}
        """Also those of tasks that have ended, until their last step is durable."""
        self._waits = CheckpointWaits([], {})

    @property
    def is_flushing(self) -> bool:
        return any(account.levels.is_flushing or account.levels.is_closing for account in self._by_name.values())

    def on_question(self, channel: Channel, question: RankQuestion) -> None:
        async def answer() -> None:
            reply = Reply(question.ticket)
            try:
                reply.answer = await self._answer(question)
            except StepLost as loss:
                self._post(Condemn(question.task, question.attempt, Failure("node_lost", str(loss))))
                return
            except RhapsodyError as error:
                reply.failure = Failure("unfit" if isinstance(error, SpecError) else "raised", str(error))
            channel.send(reply)

        spawn(answer())

    def on_retried(self, outcome: Outcome) -> None:
        if (account := self._accounts.get(outcome.task)) and account.attempt <= outcome.attempt:
            account.end_attempt()

    def on_settled(self, outcomes: list[Outcome]) -> None:
        for outcome in outcomes if self._accounts else ():
            if account := self._accounts.pop(outcome.task, None):
                account.end_attempt()
                if account.has_restored and outcome.evidence:
                    # Its result stems from the files as its first attempt found them.
                    outcome.evidence.files |= msgpack.decode(account.levels.origin.evidence, type=Evidence).files
                account.levels.is_closing = True
                spawn(self._close(account))

    def on_node_lost(self, node: str) -> None:
        self._nodes.on_node_lost(node)
        for account in self._by_name.values():
            account.levels.series.on_node_lost(node)
            account.levels.advance()

    def on_tick(self) -> None:
        now, waits = time.monotonic(), CheckpointWaits([], {})
        for task, account in self._accounts.items():
            if (held := now - min(account.asked.values(), default=now)) < _MOMENT:
                account.has_said_why = False
                continue
            if account.saving and account.saving.awaited:
                key, _ = min(account.saving.awaited.values())
                what, long = f"{account.saving.missing(key)} to save step {key[1]}", _LONG_FOR_PEERS
                waits.for_peers[task] = what
            else:
                what, long = f"its checkpoint to reach a partner node or {account.levels.path}", _LONG_FOR_STORAGE
                waits.for_storage.append(task)
            if held > long and not account.has_said_why:
                account.has_said_why = True
                account.levels.say(f"has waited {format_duration(long)} for {what}")
        if waits.for_peers:
            self._nodes.announce_change()
        if waits != self._waits:
            self._waits = waits
            self._post(waits)

    async def _answer(self, question: RankQuestion) -> Any:
        account = self._accounts.get(question.task) or self._open(self._running(question))
        account.asked[question.rank] = began = time.monotonic()
        try:
            if trouble := await asyncio.shield(account.opened):
                raise RhapsodyError(trouble)
            grant = self._core.leases.by_id[self._running(question).lease].grant
            if not (account.saving and account.restoring and account.attempt == question.attempt):
                account.end_attempt()
                account.attempt = question.attempt
                account.saving = Saving(account.levels, grant, question.attempt, self._all_levels)
                account.restoring = Restoring(account.levels, grant, question.attempt)
            if account.saving.processes.setdefault(question.rank, question.process) != question.process:
                raise RhapsodyError("another process of this task has used its checkpoint. Only one in a rank can")
            match question:
                case ReserveBuffer():
                    return await account.saving.reserve(question)
                case PartSaved():
                    return account.saving.saved(question)
                case AwaitDurable():
                    await account.saving.wait(question.rank)
                    return None
            found = await account.restoring.find(question.rank)
            account.has_restored |= found is not None
            return found
        finally:
            if account.asked.get(question.rank) == began:  # or the next attempt has asked since
                del account.asked[question.rank]

    def _running(self, question: RankQuestion) -> TaskState:
        task = self._core.tasks.unfinished.get(question.task)
        lease = self._core.leases.of_attempt(task, question.attempt)
        if not (task and lease and lease.grant[question.rank].node in self._nodes.limits):
            raise RhapsodyError(f"attempt {question.attempt} of task {question.task} is over, so it has no checkpoint")
        return task

    def _open(self, task: TaskState) -> _Account:
        async def take_up_steps() -> str:
            if before:  # the same child of its parent's last attempt
                await before.closed.wait()
            try:
                await take_up(levels, template, self._place, self._judge.stale_before(template, given))
            except (OSError, RhapsodyError) as error:
                return f"the checkpoints in {levels.path} cannot be used: {error}"
            return ""

        template, given, label = task.template, task.submission, task.label
        name = readable_name(template.name, given.series or given.key)
        origin = Origin(name, *self._judge.epoch_and_run(), given.lineage.basis if given.lineage else "", _NO_EVIDENCE)
        levels = Levels(
            Path(self._place.run_dir, "checkpoints", name),
            origin,
            self._nodes,
            lambda text: self._post(Notice(f"{label} {text}")),
            partial(self._on_commit, given.task),
        )
        before = self._by_name.get(name)
        account = self._accounts[given.task] = self._by_name[name] = _Account(
            levels, asyncio.create_task(take_up_steps())
        )
        return account

    async def _close(self, account: _Account) -> None:
        levels = account.levels
        await account.opened
        levels.try_again()
        while levels.is_flushing or levels.is_copying:
            await self._nodes.change()
        for step in levels.series.steps:
            levels.series.release(step)
        levels.advance()
        account.closed.set()
        if self._by_name[levels.path.name] is account:
            del self._by_name[levels.path.name]

    def _all_levels(self) -> list[Levels]:
        return [account.levels for account in self._by_name.values()]
