"""Runs a part of a race as a job on the test cluster."""

import json
import shlex
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lineup import ROOT


def in_a_job(function: Callable[[], object], scratch: Path, nodes: int, cores: int) -> Any:
    """What the function returns, by way of JSON."""
    code = f"import json, {function.__module__} as race; json.dump(race.{function.__name__}(), open('job.json', 'w'))"
    cluster = [ROOT / "tests/bin/cluster", "--nodes", str(nodes), "--cpus", str(cores)]
    sbatch = ["sbatch", "--wait", f"--nodes={nodes}", "--exclusive", "--output=job.out", "--wrap"]
    done = subprocess.run([*cluster, *sbatch, shlex.join([sys.executable, "-c", code])], cwd=scratch)
    if done.returncode and (scratch / "job.out").exists():
        print((scratch / "job.out").read_text(), flush=True)
    done.check_returncode()
    return json.loads((scratch / "job.json").read_text())
