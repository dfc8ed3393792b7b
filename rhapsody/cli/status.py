"""`rhapsody status`."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from msgspec import to_builtins

from rhapsody.journal.history import Counts, History, read_counts
from rhapsody.messages.records import STATES
from rhapsody.session.progress import describe_tasks, describe_use
from rhapsody.specs.units import count

_MOST_LISTED = 10


def show_status(run_dir: Path, as_json: bool) -> None:
    history, counts = read_counts(run_dir)
    status = _status(history, counts)
    print(json.dumps(status, indent=2) if as_json else "\n".join(_lines(status, history)))


def _status(history: History, counts: Counts) -> dict[str, Any]:
    totals: Counter[str] = Counter()
    for states in counts.by_name.values():
        totals.update(states)
    progress, live = history.progress, history.state == "running"
    services = to_builtins(progress.services) if progress else {}
    for service in services.values():
        if not live and service["state"] != "failed":
            service.update(state="stopped", ready=0, wanted=0)
    return {
        "version": 1,
        "state": history.state,
        "cause": history.ended.cause if history.ended else "",
        "script": history.started.script,
        "started": history.started.time,
        "elapsed": progress.elapsed if progress else 0.0,
        "nodes": [
            {"name": node.name, "cores": len(node.cores), "gpus": len(node.gpus), "memory": node.memory}
            for node in history.started.nodes
        ],
        "lost_nodes": {lost.node: lost.cause for lost in history.lost},
        "quarantined_nodes": progress.quarantined if progress else {},
        "stragglers": progress.stragglers if progress else [],
        "cores_held": progress.cores_held if progress and live else 0,
        "core_seconds": progress.core_seconds if progress else 0.0,
        "waiting_for": progress.waiting if progress and live else "",
        "tasks": {state: totals[state] for state in STATES},
        "replayed": counts.replayed,
        "tasks_by_name": counts.by_name,
        "services": services,
        "failures": [
            {"id": task, "name": name, "reason": failure.reason, "message": failure.message}
            for task, name, failure in counts.failures
        ],
    }


def _lines(status: dict[str, Any], history: History) -> list[str]:
    cause = f" ({status['cause']})" if status["cause"] else ""
    lines = [f"{status['script'] or 'The run'}: {status['state']}{cause} on {count(len(status['nodes']), 'node')}"]
    if history.progress:
        lines[0] += f", {describe_use(history.progress)}"
    lines.append(describe_tasks(status["tasks"], status["replayed"]))
    names = sorted(status["tasks_by_name"].items(), key=lambda entry: -entry[1].total())
    lines += [f"  {name}: {describe_tasks(states)}" for name, states in names[:_MOST_LISTED]]
    if len(names) > _MOST_LISTED:
        lines.append(f"  and {count(len(names) - _MOST_LISTED, 'more name')}")
    for name, service in status["services"].items():
        replicas = f", {service['ready']} of {service['wanted']} replicas" if service["wanted"] else ""
        lines.append(f"service {name!r} {service['cause'] or 'is ' + service['state']}{replicas}")
    lines += [f"lost node {node}: {cause}" for node, cause in status["lost_nodes"].items()]
    lines += [f"quarantined node {node}: {cause}" for node, cause in status["quarantined_nodes"].items()]
    lines += status["stragglers"]
    lines += filter(None, [status["waiting_for"]])
    lines += [f"task {task['id']} {task['name']!r} {task['message']}" for task in status["failures"]]
    return lines
