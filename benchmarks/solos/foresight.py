"""Sleeping tasks on the test cluster: the run on 2 nodes is simulated on 2 and on 4, and also really run on 4."""

import json
import random
import subprocess
import sys
from pathlib import Path

import rhapsody as rh
from rhapsody.journal.log import read_records
from rhapsody.messages.tasks import Outcome
from solos.in_a_job import in_a_job

NODES, CORES = 2, 4


def campaign() -> None:
    """Two rounds of a graph with wide and narrow tasks. The script waits in between."""
    rng = random.Random(0)

    def sleep(name: str, cores: int, least: float, most: float, after: list[object]) -> object:
        task = rh.Task(command=["sleep", f"{rng.uniform(least, most):.2f}"], name=name, cores=cores, after=after)
        return session.submit(task)

    with rh.Session("run") as session:
        for _ in range(2):
            wide = [sleep("wide", 3, 1, 3, []) for _ in range(6)]
            narrow = [sleep("narrow", 1, 0.3, 2, [rng.choice(wide)]) for _ in range(50)]
            sleep("summary", 2, 0.5, 1, narrow).result()


def foresight(scratch: Path) -> dict[str, list[float]]:
    figures = {}
    for size, nodes in (("its own size", NODES), ("twice the size", 2 * NODES)):
        (folder := scratch / str(nodes)).mkdir()
        in_a_job(campaign, folder, nodes, CORES)
        outcomes = [record for record in read_records(folder / "run") if isinstance(record, Outcome)]
        real = max(outcome.end for outcome in outcomes) - min(outcome.start for outcome in outcomes)
        command = ["-m", "rhapsody", "simulate", scratch / str(NODES) / "run", "--nodes", str(nodes), "--json"]
        simulated = json.loads(subprocess.check_output([sys.executable, *command]))["makespan"]
        figures[f"s of real makespan at {size}"] = [real]
        figures[f"% off at {size}"] = [100 * abs(simulated / real - 1)]
    return figures
