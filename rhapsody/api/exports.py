"""A directory's tasks as CSV, as JSON, and as a trace for Perfetto."""

import csv
from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappush, heapreplace
from typing import Any, NamedTuple, TextIO

from msgspec import json

from rhapsody.api.view.reader import Reader
from rhapsody.api.view.secrecy import hidden
from rhapsody.api.view.selection import Filter, select
from rhapsody.api.view.tasks import view
from rhapsody.journal.log import read_records
from rhapsody.messages import records
from rhapsody.messages.tasks import Outcome

VERSION = 1
COLUMNS = ("id", "name", "state", "attempts", "node", "cores", "gpus", "submitted", "start", "end", "joules")
_STARTS_A_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")


class _Slice(NamedTuple):
    start: float
    end: float
    name: str
    details: dict[str, Any]


def write_csv(reader: Reader, file: TextIO) -> None:
    writer = csv.DictWriter(file, [*COLUMNS, "seconds", "reason", "why"])
    writer.writeheader()
    for row in _rows(reader):
        writer.writerow({column: _as_text(value) if isinstance(value, str) else value for column, value in row.items()})


def write_json(reader: Reader, file: TextIO) -> None:
    _write_list(file, f'{{"version": {VERSION}, "tasks":', _rows(reader))


def write_perfetto(reader: Reader, file: TextIO) -> None:
    """In Chrome's trace format: a process for each node, and a slice for each attempt of every run."""
    _write_list(file, f'{{"otherData": {{"version": {VERSION}}}, "traceEvents":', _trace_events(reader))


def _rows(reader: Reader) -> Iterator[dict[str, Any]]:
    for task in select(reader.index, Filter()).tolist():
        shown, _ = view(reader, task)
        seconds = shown.end - shown.start if shown.end and shown.start else None
        more = {"seconds": seconds, "reason": shown.error and shown.error.reason, "why": shown.why}
        yield {column: getattr(shown, column) for column in COLUMNS} | more


def _as_text(cell: str) -> str:
    """A spreadsheet would run it otherwise."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_STARTS_A_FORMULA) else cell


def _write_list(file: TextIO, start: str, items: Iterable[object]) -> None:
    file.write(f"{start} [")
    file.writelines(f"{',' * bool(at)}\n{json.encode(item).decode()}" for at, item in enumerate(items))
    file.write("\n]}\n")


def _trace_events(reader: Reader) -> Iterator[dict[str, Any]]:
    origin = reader.index.runs[0].started.time if reader.index.runs else 0.0
    slices, counters = _recorded(reader)

    def microseconds(time: float) -> int:
        return round((time - origin) * 1e6)

    yield {"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "allocation"}}
    for time, name, value in counters:
        yield {"ph": "C", "pid": 0, "name": name, "ts": microseconds(time), "args": {"value": value}}
    for process, node in enumerate(sorted(slices), 1):
        yield {"ph": "M", "pid": process, "name": "process_name", "args": {"name": node}}
        lanes: list[tuple[float, int]] = []  # slices of one thread must not overlap
        for start, end, name, details in sorted(slices[node], key=lambda one: one.start):
            if lanes and lanes[0][0] <= start:
                heapreplace(lanes, (end, lane := lanes[0][1]))
            else:
                heappush(lanes, (end, lane := len(lanes) + 1))
            span = {"ts": microseconds(start), "dur": microseconds(end) - microseconds(start)}
            yield {"ph": "X", "pid": process, "tid": process << 16 | lane, "name": name, **span, "args": details}


def _recorded(reader: Reader) -> tuple[dict[str, list[_Slice]], list[tuple[float, str, float]]]:
    slices: defaultdict[str, list[_Slice]] = defaultdict(list)
    counters: list[tuple[float, str, float]] = []
    names, running = dict[int, str](), dict[int, records.Started]()
    replicas: dict[int, tuple[float, str, Iterable[str]]] = {}
    began = latest = 0.0

    def end_replicas(ended: Iterable[int], time: float) -> None:
        for replica in list(ended):
            start, service, its_nodes = replicas.pop(replica)
            for node in its_nodes:
                slices[node].append(_Slice(start, max(time, start), service, {"replica": replica}))

    def add_attempt(started: records.Started, ending: str) -> None:
        """One whose end no node has told."""
        details = {"task": started.task, "attempt": started.attempt, "ending": ending}
        for node in started.ranks or [started.node]:
            slices[node].append(_Slice(started.time, max(latest, started.time), names[started.task], details))

    def end_run() -> None:
        end_replicas(replicas, latest)
        for started in running.values():
            add_attempt(started, "running" if reader.is_live and began == reader.index.run.started.time else "stopped")
        running.clear()

    for record in read_records(reader.run_dir):
        match record:
            case records.RunStarted():
                end_run()
                began = record.time
                if record.fresh:
                    slices.clear()
                    counters.clear()
            case records.Submitted():
                names |= dict.fromkeys((task for task, _, _ in record.tasks), hidden(record.name))
            case records.Started():
                running[record.task] = record
            case (Outcome() as outcome) | records.Retried(outcome):
                started = running.pop(outcome.task, None)
                ending = outcome.failure.reason if outcome.failure else "done"
                details = {"task": outcome.task, "attempt": outcome.attempt, "ending": ending}
                if outcome.start:
                    for node in (started and started.ranks) or [outcome.node]:
                        slices[node].append(_Slice(outcome.start, outcome.end, names[outcome.task], details))
                elif started:
                    add_attempt(started, ending)
            case records.Placed():
                end_replicas(record.ended, record.time)
                replicas |= {one: (record.time, service, ranks) for one, (service, _, ranks) in record.began.items()}
            case (records.Progress() as progress) | records.RunEnded(progress):
                counters.append((latest := began + progress.elapsed, "cores held", progress.cores_held))
                if power := progress.power:
                    counters += [
                        (latest, "watts", power.watts),
                        *([(latest, "budget", power.budget)] if power.budget else []),
                    ]
    end_run()
    return slices, counters
