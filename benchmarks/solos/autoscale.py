"""A simulated day of LLM requests on 18 GPUs, whose spare replicas' GPUs go to a backlog of tasks."""

import csv
import json
from collections import deque
from datetime import datetime
from functools import partial
from itertools import count
from math import pi, sin
from pathlib import Path

from traces import trace

from rhapsody.messages.allocation import GPU_UNITS, Shape
from rhapsody.messages.control import Tick
from rhapsody.messages.services import Load, ReplicaGone, ReplicaLoaded, Routes, ServicePlan, StartReplica, StopReplica
from rhapsody.messages.tasks import Code, Template
from rhapsody.messages.values import ENDED_WITH_THE_RUN
from rhapsody.serving.gateway.gateway import REPORT_SECONDS
from rhapsody.simulate.prediction import nodes_of
from rhapsody.simulate.simulation import Simulation
from rhapsody.simulate.workload import Work

PAIRS, PAIR = 9, Shape(gpu_units=2 * GPU_UNITS)
START_SECONDS, HOURS = 60.0, 24
PER_CONTEXT_TOKEN, PER_GENERATED_TOKEN = 0.36e-3, 4.1e-3

Request = tuple[float, float]
"""When it arrives, and how long it takes."""


class Day(Simulation):
    """The first replicas are up when the day begins."""

    def __init__(self, requests: list[Request], length: float, runtimes: list[float], least: int) -> None:
        super().__init__(nodes_of(PAIRS, 1, 2))
        self.waits: list[float] = []
        self.serving = 0.0
        self._requests, self._runtimes, self._ids = deque(requests), runtimes, count(1)
        self._queue: deque[Request] = deque()
        self._ready: set[int] = set()
        self._busy: set[int] = set()
        self._leaving: set[int] = set()
        self._task = Template("task", "workers", "/", PAIR)
        self._seconds: dict[int, float] = {}
        self.start(ServicePlan("llm", PAIR, Code(b"", b"", [], [], False), "/", least, most=PAIRS, priority=1))
        for _ in range(PAIRS * (least < PAIRS)):
            self._submit_one()
        self.at(requests[0][0], self._arrive)
        self.at(REPORT_SECONDS, self._report)
        self.run(length)
        self.waits += (length - arrived for arrived, _ in self._queue)

    def use(self) -> float:
        return 100 * (self.serving + sum(map(self._seconds.__getitem__, self.figures.ends))) / (PAIRS * self.now)

    def wait(self, share: float) -> float:
        return sorted(self.waits)[int(share * len(self.waits))]

    def on_start(self, work: Work) -> None:
        self._submit_one()

    def on_service_command(self, command: StartReplica | StopReplica | Routes) -> None:
        if isinstance(command, StartReplica):
            self.at(self.now and self.now + START_SECONDS, partial(self.tell, ReplicaLoaded(command.replica)))
        elif isinstance(command, Routes):
            self._ready = set(command.replicas)
            self._dispatch()
        elif command.replica in self._busy:
            self._leaving.add(command.replica)
        else:
            self._ready.discard(command.replica)
            self.tell(ReplicaGone(command.replica, ENDED_WITH_THE_RUN))

    def _submit_one(self) -> None:
        id_ = next(self._ids)
        self._seconds[id_] = self._runtimes[(id_ - 1) % len(self._runtimes)]
        self.submit([Work(id_, self._task, self._seconds[id_])])

    def _arrive(self) -> None:
        self._queue.append(self._requests.popleft())
        if self._requests:
            self.at(self._requests[0][0], self._arrive)
        self._dispatch()

    def _dispatch(self) -> None:
        while self._queue and (idle := self._ready - self._busy):
            arrived, seconds = self._queue.popleft()
            self._busy.add(replica := min(idle))
            self.waits.append(self.now - arrived)
            self.at(self.now + seconds, partial(self._answer, replica, seconds))

    def _answer(self, replica: int, seconds: float) -> None:
        self.serving += seconds
        self._busy.remove(replica)
        if replica in self._leaving:
            self.tell(ReplicaGone(replica, ENDED_WITH_THE_RUN))
        self._dispatch()

    def _report(self) -> None:
        self.tell(Load("n1", "llm", 1, len(self._busy), len(self._queue), 0))
        self.tell(Tick())
        self.at(self.now + REPORT_SECONDS, self._report)


def day_of_requests(name: str = "conv") -> tuple[list[Request], float]:
    with trace(f"AzureLLMInferenceTrace_{name}.csv").open() as table:
        hour = [
            (
                datetime.fromisoformat(row["TIMESTAMP"]).timestamp(),
                int(row["ContextTokens"]) * PER_CONTEXT_TOKEN + int(row["GeneratedTokens"]) * PER_GENERATED_TOKEN,
            )
            for row in csv.DictReader(table)
        ]
    span, requests, owed = hour[-1][0] - hour[0][0], [], 0.0
    for lap in range(HOURS):
        for stamp, seconds in hour:
            at = lap * span + stamp - hour[0][0]
            owed += 0.25 + 0.75 * sin(pi * at / (HOURS * span)) ** 2
            if owed >= 1:
                owed -= 1
                requests.append((at, seconds))
    return requests, HOURS * span


def task_runtimes() -> list[float]:
    tasks = json.loads(trace("1000genome*.json").read_bytes())["workflow"]["execution"]["tasks"]
    return [task["runtimeInSeconds"] for task in tasks]


def autoscale(scratch: Path) -> dict[str, list[float]]:
    requests, length = day_of_requests()
    fixed, elastic = (Day(requests, length, task_runtimes(), least) for least in (PAIRS, 1))
    figures = {"points more use": [elastic.use() - fixed.use()]}
    for name, day in (("fixed", fixed), ("autoscaled", elastic)):
        figures[f"% use, {name}"] = [day.use()]
        figures[f"s of wait at the 95th percentile, {name}"] = [day.wait(0.95)]
        figures[f"s of wait at the 99th percentile, {name}"] = [day.wait(0.99)]
    return figures
