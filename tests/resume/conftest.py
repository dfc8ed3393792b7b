import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

PRELUDE = """
import json, os, sys
from pathlib import Path
import rhapsody as rh

def note(case):
    with open(os.environ["LOG"], "a") as log:
        print(case, file=log)

def report(futures):
    for future in futures.values():
        future.exception()
    print(json.dumps({case: future.why() for case, future in futures.items()}))
"""


class Project:
    """A user's folder, whose script notes each case that really runs."""

    def __init__(self, folder):
        self.folder = folder
        self.log = folder / "ran.log"
        self.env = {"LOG": str(self.log), "PYTHONDONTWRITEBYTECODE": "1"}

    def write(self, name, text, executable=False):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        if executable:
            path.chmod(0o755)

    def script(self, text):
        self.write("script.py", PRELUDE + textwrap.dedent(text))

    def run(self, *arguments, code=0, **env):
        """The cases that ran, in order. `printed` and `said` are the script's two streams."""
        self.log.write_text("")
        done = subprocess.run(
            [sys.executable, "script.py", *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.env | env,
            capture_output=True,
            text=True,
            timeout=200,
        )
        assert done.returncode == code, done.stdout + done.stderr
        self.printed, self.said = done.stdout, done.stderr
        return self.log.read_text().splitlines()

    @property
    def answer(self):
        return json.loads(self.printed.splitlines()[-1])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    return Project(Path(tmp_path_factory.mktemp("project")))
