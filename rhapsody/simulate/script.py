"""Stands in for the user's script: it takes each step when that is due."""

from collections import deque
from collections.abc import Iterable
from math import inf
from typing import TYPE_CHECKING

from rhapsody.messages import control
from rhapsody.messages.services import ServicePlan
from rhapsody.simulate.workload import Sizing, Work

if TYPE_CHECKING:
    from rhapsody.simulate.simulation import Simulation


class Script:
    def __init__(self, run: "Simulation", steps: Iterable[Work | Sizing]) -> None:
        self.steps = deque(steps)
        self._run = run
        self._waits = True
        self.on_ends()

    def on_ends(self) -> None:
        if self._waits and self.steps and self.steps[0].ended <= self._run.figures.ended:
            self._waits = False
            self._run.at(self._run.now + self.steps[0].delay, self._go_on)

    def _go_on(self) -> None:
        run, steps, works = self._run, self.steps, list[Work]()
        while True:
            if isinstance(step := steps.popleft(), Work):
                works.append(step)
            else:
                run.submit(works)
                works = []
                self._resize(step)
            if not steps or steps[0].delay or steps[0].ended > run.figures.ended:
                break
        run.submit(works)
        self._waits = True
        self.on_ends()

    def _resize(self, sizing: Sizing) -> None:
        """Each is started as a pool, so that it takes the tasks that are routed to it."""
        run, name = self._run, sizing.name
        if not sizing.least:
            run.ask(name, control.StopService(0, name, 0))
        elif (known := run.core.supervisor.services.get(name)) and not known.closed:
            run.ask(name, control.Scale(0, name, 0, sizing.least))
        else:
            plan = ServicePlan(name, sizing.shape, None, "/", sizing.least, max_batch=0, start_timeout=inf)
            plan.most, plan.priority = sizing.most, sizing.priority
            run.start(plan)
