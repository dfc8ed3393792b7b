"""What tests in several files need."""

import itertools
import json
import os
import shutil
import subprocess
import sys
import time
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import psutil
import pytest

ROOT = Path(__file__).resolve().parent.parent
MELT = Path("/usr/share/lammps/examples/melt/in.melt")
MELT_STEP_250 = "250 1.6645597 -4.7774327 0 -2.2812174 5.7526089"
"""From LAMMPS's own logs of that example."""
MOCK_SERVER = [sys.executable, str(ROOT / "tests/scripts/mock_server.py"), "--host", "{host}", "--port", "{port}"]
LLM = ROOT / ".llm"
_DIRECT = build_opener(ProxyHandler({}))


def need(*programs, root=False, files=()):
    missing = [program for program in programs if not shutil.which(program)]
    missing += [str(path) for path in files if not path.exists()]
    if root and subprocess.run([ROOT / "tests/bin/offline", "true"], capture_output=True).returncode:
        missing.append("root")
    if missing:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {', '.join(missing)}: see `make setup-full`")


def need_lammps():
    need("lmp", "mpiexec.openmpi", files=[MELT])


def need_llm():
    need(files=[LLM / "bin/llama-server", LLM / "smol.gguf"])


def need_torch():
    if not find_spec("torch"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs torch: see `make setup-full`")


def need_two_cores():
    if len(os.sched_getaffinity(0)) < 2:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs two cores")


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not so after {seconds} s"
        time.sleep(0.01)
    return value


def hold(gate):
    """As a task: says that it runs by writing its pid to GATE.started, and ends when GATE exists."""
    Path(f"{gate}.pid").write_text(str(os.getpid()))
    os.rename(f"{gate}.pid", f"{gate}.started")
    until(Path(gate).exists, 120)
    return "released"


def started(gate):
    until(Path(f"{gate}.started").exists)
    return int(Path(f"{gate}.started").read_text())


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def cli(*arguments, code=0):
    done = subprocess.run([sys.executable, "-m", "rhapsody", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def status(run_dir):
    return json.loads(cli("status", run_dir, "--json").stdout)


def controller_of(run_dir):
    """A fork of the keeper, which owns the directory."""
    keeper = psutil.Process(json.loads(Path(run_dir, "owner").read_text())["pid"])
    return min(keeper.children(), key=psutil.Process.create_time)


def thermo_lines(log):
    return [" ".join(line.split()) for line in log.splitlines()]


def double_bookings(spans):
    """Of (node, cpus, start, end), the pairs that had one core at one time."""
    by_core = {}
    for span in spans:
        for cpu in span[1]:
            by_core.setdefault((span[0], cpu), []).append(span)
    clashes = []
    for holders in by_core.values():
        holders.sort(key=lambda span: span[2])
        clashes += [(a, b) for a, b in itertools.pairwise(holders) if b[2] < a[3]]
    return clashes


def save_results(*experiments):
    """Runs each function, and writes its result or error to `seen.json` under its name."""
    seen = {}
    for experiment in experiments:
        try:
            seen[experiment.__name__] = experiment()
        except Exception as error:
            seen[experiment.__name__] = f"{type(error).__name__}: {error}"
    Path("seen.json").write_text(json.dumps(seen))


def http(url, token=None, body=None, method=None, **headers):
    """The reply's status and body. A `body` that is not bytes goes as JSON."""
    if not isinstance(body, bytes | None):
        body = json.dumps(body).encode()
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    try:
        with _DIRECT.open(Request(url, body, headers, method=method), timeout=100) as reply:
            return reply.status, reply.read()
    except HTTPError as refusal:
        with refusal:
            return refusal.code, refusal.read()


def as_npy(array):
    import numpy as np

    np.save(file := BytesIO(), array)
    return file.getvalue()


def from_npy(data):
    import numpy as np

    return np.load(BytesIO(data))
