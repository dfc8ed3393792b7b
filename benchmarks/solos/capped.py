"""A simulated week of training runs on 64 V100s under 10 kW, admitted by learned draws and by nameplate."""

import csv
from itertools import count
from pathlib import Path

from traces import trace

from rhapsody.messages.allocation import GPU_UNITS, Shape
from rhapsody.messages.power import Rating
from rhapsody.messages.tasks import Template
from rhapsody.policies import PowerBudget
from rhapsody.simulate.prediction import nodes_of
from rhapsody.simulate.simulation import Simulation
from rhapsody.simulate.workload import Work

NODES, GPUS = 16, 4
RATING = Rating(node_watts=0, core_watts=0, gpu_watts=250, idle_gpu_watts=36)
BUDGET, SECONDS = 10_000, 7 * 86_400
WAITING, URGENT_EVERY = 64, 10


class Week(Simulation):
    def __init__(self, rows: list[dict[str, str]], has_sensors: bool) -> None:
        super().__init__(nodes_of(NODES, GPUS, GPUS), [PowerBudget(BUDGET)], RATING, has_sensors)
        self.works: dict[int, Work] = {}
        self._rows, self._ids = rows, count(1)
        for _ in range(WAITING):
            self._submit_one()
        self.run(SECONDS)

    def on_start(self, work: Work) -> None:
        self._submit_one()

    def work_done(self) -> float:
        return sum(self.works[task].seconds for task in self.figures.ends)

    def urgent_stretch(self) -> list[float]:
        """Without a budget, each would run for exactly its time."""
        starts, ends = self.figures.starts, self.figures.ends
        return [(ends[id_] - starts[id_]) / self.works[id_].seconds for id_ in ends if id_ % URGENT_EVERY == 0]

    def _submit_one(self) -> None:
        row = self._rows[((id_ := next(self._ids)) - 1) % len(self._rows)]
        template = Template(row["dataset"], "workers", "/", Shape(gpu_units=GPU_UNITS))
        template.priority = int(id_ % URGENT_EVERY == 0)
        watts = float(row["average_power"]) - (RATING.idle_gpu_watts or 0)
        self.works[id_] = Work(id_, template, float(row["time_per_epoch"]), watts=watts)
        self.submit([self.works[id_]])


def capped(scratch: Path) -> dict[str, list[float]]:
    with trace("summary_power_v100.csv").open() as table:
        rows = [row for row in csv.DictReader(table) if float(row["power_limit"]) == RATING.gpu_watts]
    learned, nameplate = Week(rows, has_sensors=True), Week(rows, has_sensors=False)
    assert learned.grid
    return {
        "GPU-hours of work by learned draws": [learned.work_done() / 3600],
        "GPU-hours of work by nameplate": [nameplate.work_done() / 3600],
        "% of the time over budget": [100 * learned.grid.seconds_over / SECONDS],
        "% longer for the most delayed urgent task": [100 * (max(learned.urgent_stretch()) - 1)],
    }
