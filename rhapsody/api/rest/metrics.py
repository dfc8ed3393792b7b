"""The status, in Prometheus's terms."""

from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from rhapsody.messages.records import Progress

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def render(status: dict[str, Any], progress: Progress | None) -> bytes:
    return generate_latest(SimpleNamespace(collect=lambda: _families(status, progress)))


def _families(status: dict[str, Any], progress: Progress | None) -> Iterator[Metric]:
    services, free = status["services"], status["free"] or {}

    def by_service(field: str) -> dict[str, float]:
        return {name: service[field] for name, service in services.items()}

    yield _family("tasks", "Tasks by state.", status["tasks"], "state")
    yield _family("nodes", "Nodes that are not lost.", status["total"]["nodes"])
    for name, field in (("cores", "cores"), ("gpus", "gpus"), ("memory_bytes", "memory")):
        yield _family(name, "Of the allocation.", status["total"][field])
        yield _family(f"free_{name}", "Held by no task or replica.", free.get(field))
    yield _family("time_left_seconds", "Until the run begins to stop.", status["time_left"])
    yield _family("watts", "The allocation's draw.", status["watts"])
    yield _family("budget_watts", "The power budget.", status["budget_watts"])
    yield _family("joules_total", "Since the run began.", status["joules"])
    yield _family("held_core_seconds_total", "Held by tasks and replicas.", progress.core_seconds if progress else 0)
    yield _family("idle_core_seconds_total", "Held by nobody.", progress.idle if progress else {}, "cause")
    yield _family("service_replicas", "Those that are ready.", by_service("ready"), "service")
    yield _family("service_queued_calls", "Waiting for a replica.", by_service("queued"), "service")
    yield _family("service_calls_total", "Answered.", by_service("answered"), "service")
    seconds = {name: service["answered"] * (service["mean_seconds"] or 0.0) for name, service in services.items()}
    yield _family("service_call_seconds_total", "From arrival to answer.", seconds, "service")


def _family(name: str, meaning: str, values: Mapping[str, float] | float | None, label: str = "") -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    family = kind(f"rhapsody_{name}", meaning, labels=[label] if label else [])
    if isinstance(values, Mapping):
        for key, value in values.items():
            family.add_metric([key], value)
    elif values is not None:
        family.add_metric([], values)
    return family
