"""The rules of a run: a handler for each event, and one decision after them.

A task comes in at `on_submit`, and waits in `Tasks` until it is ready. In `decide`, the `Scheduler` grants it resources
and sends it out on one of the `Leases`. `Attempts.on_report` retries it or settles it, and `_conclude` announces that.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from rhapsody.core.attempts import Attempts
from rhapsody.core.cancellations import Cancellations
from rhapsody.core.capacity import Capacity
from rhapsody.core.children import Children, Parent
from rhapsody.core.claims import Claims
from rhapsody.core.extras import Extras
from rhapsody.core.fit import Fit
from rhapsody.core.leases import Lease, Leases
from rhapsody.core.ledger import Demand, Ledger
from rhapsody.core.overview import Overview
from rhapsody.core.pools import Pools
from rhapsody.core.power.metering import Metering
from rhapsody.core.preemption import Preemption
from rhapsody.core.quarantine import Quarantine
from rhapsody.core.scheduler import Scheduler
from rhapsody.core.stalls import Stalls
from rhapsody.core.states import Group, TaskState
from rhapsody.core.store_waits import StoreWaits
from rhapsody.core.supervisor import Supervisor
from rhapsody.core.tasks import Tasks
from rhapsody.core.walltime import Walltime
from rhapsody.core.why import why
from rhapsody.messages import control, services, watch
from rhapsody.messages.allocation import NodeInfo
from rhapsody.messages.base import Message
from rhapsody.messages.control import Reply
from rhapsody.messages.plugins import PowerPolicy, ScalingPolicy, SchedulingPolicy, WatchPolicy
from rhapsody.messages.power import Reading
from rhapsody.messages.records import Progress
from rhapsody.messages.tasks import Fulfil, Lend, Promise, Report, Run, Settled, Submit, SubmitTogether, Template
from rhapsody.messages.values import CANCELLED, Failure

if TYPE_CHECKING:
    from rhapsody.core.power.budget import Budget


class Core:
    def __init__(
        self,
        nodes: list[NodeInfo],
        policy: SchedulingPolicy,
        now: float,
        most_steps: int | None = None,
        scaling: ScalingPolicy | None = None,
        watching: WatchPolicy | None = None,
    ) -> None:
        self.ledger = ledger = Ledger(nodes)
        self.tasks = tasks = Tasks()
        self.leases = leases = Leases(ledger, most_steps)
        self.scheduler = Scheduler(ledger, Capacity(nodes), tasks, leases, policy)
        self.supervisor = Supervisor(ledger)
        self.pools = Pools(self.supervisor, tasks, leases)
        self.extras = Extras(ledger, self.supervisor, tasks.ready, self.pools, scaling)
        self.cancellations = Cancellations(tasks, leases)
        self.children = Children(ledger, tasks, leases, self.scheduler, self.cancellations)
        self.walltime = Walltime(tasks, leases, self.children)
        self.preemption = Preemption(ledger, tasks, leases, self.scheduler, self.supervisor, self.extras, self.children)
        self.metering = Metering(ledger, leases, self.supervisor)
        self.budget: Budget | None = None
        self.store_waits = StoreWaits(tasks, leases, self.children)
        self.stalls = Stalls(watching, tasks, leases, self._waiting_ranks)
        self.quarantine = Quarantine(watching, ledger, tasks, self.scheduler) if watching else None
        self._fit = Fit(
            ledger,
            tasks,
            leases,
            self.scheduler,
            self.supervisor,
            self.extras,
            self.pools,
            self.quarantine,
            self.walltime,
        )
        self._attempts = Attempts(
            ledger, tasks, leases, self.cancellations, self.children, self.walltime, self.quarantine, self._fit.of_task
        )
        self._claims = Claims(
            ledger, self._fit, self.scheduler, self.children, self.supervisor, self.extras, self.preemption
        )
        self._overview = Overview(ledger, now)
        self._whys: list[control.Why] = []
        self._ticked = False
        self._handlers: dict[type, Callable[[Any, float], Iterable[Message]]] = {
            Submit: self.on_submit,
            SubmitTogether: self.on_submit_together,
            Promise: self.on_promise,
            Fulfil: self.on_fulfil,
            Report: self._attempts.on_report,
            Lend: self.children.on_lend,
            control.Reclaim: self.children.on_reclaim,
            control.CheckFit: self.on_check_fit,
            control.Why: self.on_why,
            control.IsRunning: self.cancellations.on_is_running,
            control.Cancel: self.cancellations.on_cancel,
            control.CancelQueued: self.cancellations.on_cancel_queued,
            control.NodeLost: self.on_node_lost,
            control.Tick: self.on_tick,
            control.TimeLeft: self.walltime.on_time_left,
            control.Stop: self.walltime.on_stop,
            control.Heeding: self.preemption.on_heeding,
            control.SawStopping: self.walltime.on_saw_stopping,
            control.Goodbye: self.on_goodbye,
            control.StartService: self.on_start_service,
            **dict.fromkeys(control.ServiceQuestion.__subclasses__(), self.on_service_question),
            services.ReplicaLoaded: self.supervisor.on_loaded,
            services.Applied: self.supervisor.on_applied,
            services.ReplicaGone: self.supervisor.on_gone,
            services.Blame: self.supervisor.on_blame,
            services.Load: self.extras.on_load,
            control.AwaitKey: self.store_waits.on_await,
            control.KeyAwaited: self.store_waits.on_awaited,
            control.Leaving: self.store_waits.on_leaving,
            Reading: self.metering.on_reading,
            watch.Pulses: self.stalls.on_pulses,
            watch.CheckpointWaits: self.stalls.on_checkpoint_waits,
            watch.Examined: self.on_examined,
            watch.Condemn: self._attempts.on_condemn,
        }

    def set_budget(self, policy: PowerPolicy, now: float) -> list[Message]:
        """Raises `SpecError`, and then changes nothing. The policy's schedule counts from now."""
        from rhapsody.core.power.budget import Budget

        account, notices = self.metering.for_budget(policy, now)
        parts = self.metering, self.tasks, self.leases, self.scheduler, self.extras, self.preemption
        self.budget = Budget(policy, account, *parts, self._waiting_tasks, now)
        return notices

    def handle(self, event: Message, now: float) -> list[Message]:
        """Takes note of an event. Nothing starts before `decide`, so that many events share one decision."""
        self._overview.advance(now)
        if emptied := self.leases.emptied:
            self.leases.emptied = None
            if type(event) is Submit and (run := self._encore(emptied, event, now)):
                return [run]
        return self._conclude(list(self._handlers[type(event)](event, now)))

    def decide(self, now: float) -> list[Message]:
        """In this order: what can no longer run ends, the budget is kept, claims are served, and tasks start."""
        self._overview.advance(now)
        commands: list[Message] = []
        ticked, self._ticked, is_stopping = self._ticked, False, self.walltime.stop is not None
        if self.supervisor.changed:
            commands = self._conclude(self._fit.catch_up())
        if self.quarantine and self.quarantine.is_due:
            commands = self._conclude([*commands, *self._fit.close_distrusted(), *self._fit.catch_up()])
        if self.leases.power:
            self.metering.catch_up(now)
            commands += self.budget.decide(now, ticked, is_stopping) if self.budget else ()
        has_claims = self.children.returning or self.ledger.claimed or self.preemption.claims
        if has_claims or self.supervisor.missing or self.extras.wanting:
            self.leases.emptied = None
            commands = self._conclude(commands + self._claims.serve(now, is_stopping))
            self.metering.catch_up(now)
        if is_stopping:
            self.scheduler.halt()
        else:
            if self.walltime.is_limited:
                commands += self.walltime.hold_back(now)
            commands += self.scheduler.schedule(now)
            if self.tasks.ready_in_pools:
                commands += self.pools.schedule(now)
            if ticked:
                commands = self._conclude([*commands, *self._unblock(now)])
        if self.supervisor.unannounced:
            commands += self.supervisor.announce(now)
        while self._whys:
            question = self._whys.pop()
            task = self.tasks.unfinished.get(question.task)
            commands.append(Reply(question.ticket, task and why(self, task, now)))
        return commands

    def progress(self, now: float) -> Progress:
        return self._overview.progress(self, now)

    def count_replayed(self, tasks: int) -> None:
        self.tasks.finished["done"] += tasks
        self._overview.replayed += tasks

    def template_of(self, task: int) -> Template | None:
        """None once the task has ended."""
        return state.template if (state := self.tasks.unfinished.get(task)) else None

    def on_submit(self, event: Submit, now: float) -> Iterable[Message]:
        """A task that can never run, or whose dependency has failed, ends at once."""
        template = event.template
        parent, refusal = self._check(event, (template.shape,))
        for submission in event.submissions:
            task = TaskState(submission, template, template.priority)
            if parent and event.parent:
                self.children.adopt(parent, event.parent[2], task)
            spoiled = self.tasks.add(task)
            if failure := refusal or submission.refusal or spoiled:
                self.tasks.drop(task, failure)
        return ()

    def on_submit_together(self, event: SubmitTogether, now: float) -> Iterable[Message]:
        """They share the highest of their priorities, and any one's refusal."""
        given = [(member.template, submission) for member in event.members for submission in member.submissions]
        group = Group(tuple(template.shape for template, _ in given))
        priority = max(template.priority for template, _ in given)
        group.members = [TaskState(submission, template, priority, group=group) for template, submission in given]
        parent, refusal = self._check(event.members[0], group.demand)
        for task in group.members:
            if parent and (origin := event.members[0].parent):
                self.children.adopt(parent, origin[2], task)
            spoiled = self.tasks.add(task)
            refusal = refusal or task.submission.refusal or spoiled
        if refusal:
            self.tasks.drop(group.members[0], refusal)
        return ()

    def on_promise(self, event: Promise, now: float) -> Iterable[Message]:
        self.tasks.promises.add(event.task)
        return ()

    def on_fulfil(self, event: Fulfil, now: float) -> Iterable[Message]:
        self.tasks.fulfil(event.outcome)
        return ()

    def on_check_fit(self, question: control.CheckFit, now: float) -> Iterator[Message]:
        yield Reply(question.ticket, failure=self._fit.refusal(question.shapes, question.pool))

    def on_why(self, question: control.Why, now: float) -> Iterable[Message]:
        """Answered after the next decision, which may start the task."""
        self._whys.append(question)
        return ()

    def on_start_service(self, question: control.StartService, now: float) -> Iterator[Message]:
        """A quarantine is no reason to refuse it. Tasks that no longer fit beside its replicas end."""
        self._fit.open_all()
        yield from self._fit.catch_up()
        yield from self.supervisor.on_start(question, now)
        yield from self._fit.catch_up()

    def on_service_question(self, question: control.ServiceQuestion, now: float) -> Iterator[Message]:
        if isinstance(question, control.Scale):
            self._fit.open_all()
        yield from self._fit.catch_up()
        yield from self.supervisor.on_question(question, now)
        yield from self._fit.catch_up()

    def on_node_lost(self, event: control.NodeLost, now: float) -> Iterator[Message]:
        """It is nobody's fault, so it costs no retry or restart."""
        self.ledger.remove_node(event.node)
        if self.leases.power:
            self.leases.power.on_node_lost(event.node, now)
        yield from self.supervisor.on_node_lost(event.node)
        yield from self.store_waits.on_node_lost(event.node)
        self._fit.on_node_lost(event.node)
        yield from self._attempts.on_node_lost(event.node, event.cause, now)

    def on_examined(self, event: watch.Examined, now: float) -> Iterator[Message]:
        """A stalled attempt is ended once all of its nodes have said what its ranks were doing."""
        if verdict := self.stalls.on_examined(event):
            yield from self._attempts.on_condemn(verdict, now)

    def on_tick(self, event: control.Tick, now: float) -> Iterator[Message]:
        """Deadlines pass. What needs a decision first is left to `_unblock`."""
        self._ticked = True
        if self.quarantine:
            self.quarantine.on_tick(now)
            yield from self.stalls.on_tick(now, is_stopping=bool(self.walltime.stop))
        yield from self._attempts.on_tick(now)
        yield from self.supervisor.on_tick(now)
        yield from self.extras.on_tick(now)
        yield from self.walltime.on_tick(now)

    def on_goodbye(self, event: control.Goodbye, now: float) -> Iterator[Message]:
        """Nothing outlives the script."""
        yield from self.cancellations.cancel_all(even_running=True)
        yield from self.supervisor.close_all()

    def _encore(self, emptied: Lease, event: Submit, now: float) -> Run | None:
        """A script that waits for each quick task gets the same grant again. The policy is next asked after a tick."""
        submission, supervisor = event.submissions[0], self.supervisor
        if event.template is not emptied.template or len(event.submissions) > 1 or event.parent:
            return None
        if submission.needs or submission.after or submission.refusal:
            return None
        if supervisor.changed or supervisor.missing or self.extras.wanting or emptied.node in self.ledger.closed:
            return None
        if self.budget or self.walltime.stop or (event.template.estimate and self.walltime.is_limited):
            return None
        task = TaskState(submission, event.template, event.template.priority)
        self.tasks.add_as_started(task)
        self.ledger.take(event.template.shape, emptied.grant)
        return self.leases.send(self.leases.open(task, emptied.grant, now), [task])

    def _check(self, event: Submit, demand: Demand) -> tuple[Parent | None, Failure | None]:
        """The tasks' parent, and why they cannot run."""
        refusal = self._fit.refusal(demand, event.template.pool)
        if event.parent is None:
            return None, refusal
        task, attempt, rank = event.parent
        parent = self.children.parent(task, attempt)
        if parent is None:
            return None, CANCELLED
        if refusal or event.template.pool or self.walltime.stop:
            return parent, refusal
        return parent, self.children.refusal(parent, rank, demand)

    def _waiting_tasks(self) -> set[int]:
        return {*self.children.lenders, *self.store_waits.by_task}

    def _waiting_ranks(self, task: int) -> set[int]:
        parent = self.children.lenders.get(task)
        return self.store_waits.ranks_of(task).union(parent.lent if parent else ())

    def _unblock(self, now: float) -> Iterator[Message]:
        """What has not started after a tick's decision may need a replica to yield, or may never start."""
        yield from self.extras.make_way(self.scheduler.capacity, now)
        yield from self.preemption.on_tick(now)
        if self.children.lenders or self.store_waits.open:
            room_is_coming = self.pools.awaits_a_replica() or self.extras.may_make_room()
            room_is_coming |= bool(self.leases.asked or (self.budget and self.budget.holds_back))
            room_is_coming |= bool(self.quarantine and self.quarantine.holds_back_retries())
            if self.children.lenders and not room_is_coming:
                self.children.break_deadlock()
            yield from self.store_waits.break_deadlock(now, room_is_coming)

    def _conclude(self, commands: list[Message]) -> list[Message]:
        """Adds what follows from the ends of leases and tasks."""
        if self.leases.farewells:
            commands += self.leases.farewells
            self.leases.farewells = []
        if self.cancellations.pending:
            commands += self.cancellations.answer()
        if self.tasks.settled:
            if self.children.parent_of:
                self.children.on_settled(self.tasks.settled)
            # Ahead of the replies, so that a future is settled by the time its `cancel` returns.
            commands.insert(0, Settled(self.tasks.settled))
            self.tasks.settled = []
        return commands
