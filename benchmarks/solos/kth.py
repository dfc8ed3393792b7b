"""The first 10,000 jobs of the KTH SP2 log on 100 simulated processors, under the default policy."""

from pathlib import Path

from traces import trace

from rhapsody.messages.power import Rating
from rhapsody.simulate.prediction import nodes_of, predict
from rhapsody.simulate.sources import read_workload


def kth(scratch: Path) -> dict[str, list[float]]:
    workload = read_workload(trace("kth*.swf"))
    return {
        f"mean bounded slowdown, as {name}": [predict(workload, nodes_of(*size, 0), Rating()).mean_bounded_slowdown]
        for name, size in (("one node", (1, 100)), ("100 nodes", (100, 1)))
    }
