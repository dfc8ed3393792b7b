"""The results as a table and as JSON."""

import itertools
import json
import math
import os
import platform
import re
from collections.abc import Sequence
from pathlib import Path

import psutil
from launch import Result
from lineup import RHAPSODY

COLUMNS = "  {:<13}{:>9}  {:<20}{:>11}  {:<17}{}"


def as_text(results: Sequence[Result]) -> str:
    lines = []
    for race, group in itertools.groupby(results, lambda result: result.heat.race):
        header = COLUMNS.format("entrant", race.unit, "range of rounds", "our speed", "target", "version")
        lines += [f"{race.title} ({race.name})", header, *(_row(result, results) for result in group), ""]
    return "\n".join([*lines, _machine()])


def as_json(results: Sequence[Result]) -> str:
    heats = [
        {
            "race": result.heat.race.name,
            "entrant": result.heat.entrant.name,
            "version": result.version,
            "problem": result.problem,
            "unit": result.heat.race.unit,
            "median": result.median,
            "rounds": result.rounds,
            "speedup": _speedup(result, results),
            "target": _target(result),
            "met": _met(result, results),
        }
        for result in results
    ]
    return json.dumps({"machine": _machine(), "heats": heats}, indent=2) + "\n"


def _row(result: Result, results: Sequence[Result]) -> str:
    name = result.heat.entrant.name
    if result.median is None:
        return f"  {name:<13}{result.problem}"
    speedup, target = _speedup(result, results), _target(result)
    verdict = {True: "met", False: "MISSED", None: "not judged"}[_met(result, results)]
    return COLUMNS.format(
        name,
        _figure(result.median),
        f"{_figure(min(result.rounds))} to {_figure(max(result.rounds))}",
        # Rounded down, so that a near miss never reads as the target.
        "" if speedup is None else f"{math.floor(speedup * 100) / 100:.2f}x",
        "" if target is None else f"{target:g}x {verdict}",
        result.version,
    )


def _speedup(peer: Result, results: Sequence[Result]) -> float | None:
    """How many times as fast as this peer Rhapsody was, if both finished the race."""
    race = peer.heat.race
    ours = next((r for r in results if r.heat.race is race and r.heat.entrant is RHAPSODY), None)
    if ours is None or ours is peer or ours.median is None or peer.median is None:
        return None
    return peer.median / ours.median if race.lower_is_better else ours.median / peer.median


def _target(peer: Result) -> float | None:
    return peer.heat.race.targets.get(peer.heat.entrant)


def _met(peer: Result, results: Sequence[Result]) -> bool | None:
    speedup, target = _speedup(peer, results), _target(peer)
    return None if speedup is None or target is None else speedup >= target


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def _machine() -> str:
    model = re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return (
        f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} usable CPUs, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB; "
        f"{platform.system()} {platform.release()}; Python {platform.python_version()}"
    )
