import os
import subprocess
import sys
import textwrap
from contextlib import suppress

import pytest

import rhapsody as rh


@pytest.fixture(scope="session", autouse=True)
def _outside_any_job():
    """The tests' sessions must not take over a job that pytest happens to run in."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "RHAPSODY_"))]:
        del os.environ[name]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def shared_session(tmp_path_factory):
    # Left by an exception, which cancels whatever a failed test has left running.
    with suppress(EOFError), rh.Session(tmp_path_factory.mktemp("run"), cores=2) as session:
        yield session
        raise EOFError


@pytest.fixture
def s(shared_session):
    """A two-core session, shared by a module's tests. Each must leave it idle."""
    return shared_session


@pytest.fixture
def script(tmp_path):
    """Runs a text as a user's script, and gives the finished process. It must exit with `code`."""

    def run(text, code=0, env=None, name="script.py"):
        (tmp_path / name).write_text(textwrap.dedent(text))
        done = subprocess.run(
            [sys.executable, name], env=os.environ | (env or {}), capture_output=True, text=True, timeout=200
        )
        assert done.returncode == code, done.stdout + done.stderr
        return done

    return run
