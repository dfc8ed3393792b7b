import os
import subprocess
import sys
from pathlib import Path

import pytest

from support import ROOT, until


@pytest.fixture(autouse=True)
def _without_this_machine_s_sensors(tmp_path, monkeypatch):
    monkeypatch.setenv("RHAPSODY_SYSFS", str(tmp_path / "sys"))


@pytest.fixture
def rapl(tmp_path):
    """A machine that idles at 50 W, and whose counter follows the processes. Gives its draw since some time."""
    sysfs = tmp_path / "sys"
    counter = subprocess.Popen([sys.executable, ROOT / "tests/bin/rapl", sysfs, "50"])
    until(lambda: os.path.exists(sysfs / "truth") and os.path.getsize(sysfs / "truth"))

    def draws(since=0.0):
        looks = (map(float, line.split()) for line in Path(sysfs, "truth").read_text().splitlines()[:-1])
        return [watts for at, watts in looks if at >= since]

    yield draws
    counter.kill()
    counter.wait()
