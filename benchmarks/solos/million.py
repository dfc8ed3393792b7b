"""A long run must be neither slower per task than a short one, nor large, and it must be quick to resume."""

import json
import re
import subprocess
import sys
from collections import deque
from concurrent.futures import Future
from pathlib import Path
from time import perf_counter
from typing import Any

import psutil
from workloads import WORKERS, check, echo

import rhapsody as rh

SHORT, LONG = 100_000, 1_000_000


def million(scratch: Path) -> dict[str, list[float]]:
    short = [_run(scratch / f"before-{number}", SHORT)[0] for number in range(2)]
    began = perf_counter()
    rate, peak = _run(scratch / "long", LONG)
    ran = perf_counter() - began
    began = perf_counter()
    check(True, _status(scratch / "long")["tasks"]["done"] >= LONG)
    status = perf_counter() - began
    files = len(list((scratch / "long").rglob("*")))
    began = perf_counter()
    _run(scratch / "long", LONG)
    resumed = perf_counter() - began
    check(True, _status(scratch / "long")["replayed"] >= LONG)
    short += [_run(scratch / f"after-{number}", SHORT)[0] for number in range(2)]
    return {
        f"tasks/s at {SHORT:,}": short,
        f"tasks/s at {LONG:,}": [rate],
        "MB": [peak / 1e6],
        "files": [files],
        "seconds to run": [ran],
        "seconds to resume": [resumed],
        "seconds for status": [status],
    }


def _status(run_dir: Path) -> Any:
    command = [Path(sys.executable).with_name("rhapsody"), "status", run_dir, "--json"]
    return json.loads(subprocess.check_output(command))


def _run(run_dir: Path, tasks: int) -> tuple[float, int]:
    """Tasks a second, and bytes at the peak. Nothing holds the script back from submitting."""
    unchecked: deque[Future[int]] = deque()
    checked = 0
    with rh.Session(run_dir, cores=WORKERS) as session:
        check(list(range(-1000, 0)), list(session.map(echo, range(-1000, 0))))  # starts the workers
        start = perf_counter()
        for x in range(tasks):
            unchecked.append(session.submit(echo, x))
            while unchecked and (x == tasks - 1 or unchecked[0].done()):
                check(checked, unchecked.popleft().result())
                checked += 1
        rate = tasks / (perf_counter() - start)
        script = psutil.Process()
        (keeper,) = script.children()
        (controller,) = keeper.children()
        return rate, sum(map(_peak_bytes, (script, keeper, controller)))


def _peak_bytes(process: psutil.Process) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())[0]) * 1024
