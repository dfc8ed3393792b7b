"""Things for a task's `setup` and `container` to name."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import rhapsody as rh
from support import need

LMOD = Path("/usr/share/lmod/lmod/init/bash")


def executable(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)
    return path


def install_greeter(folder):
    """Versions 1 and 2 of a Lmod module with the program `greet`. Gives the line that makes them known."""
    need(files=[LMOD])
    (folder / "modules/greeter").mkdir(parents=True)
    for version in "12":
        program = executable(folder / version / "greet", f'#!/bin/sh\necho "hello {version}" "$@"\n')
        module = f'prepend_path("PATH", "{program.parent}")\nsetenv("GREETER", "{version}")\n'
        (folder / f"modules/greeter/{version}.lua").write_text(module)
    return f"module use {folder}/modules"


def make_venv(folder):
    """It has only the package `flavour`, and no Rhapsody. Gives the line that activates it."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    packages(folder).joinpath("flavour.py").write_text("NAME = 'mint'\n")
    return f"source {folder}/bin/activate"


def packages(venv):
    return Path(sysconfig.get_path("purelib", "venv", {"base": str(venv)}))


def whose():
    import flavour

    return sys.prefix, flavour.NAME


def launch_failure(future):
    error = future.exception()
    assert isinstance(error, rh.TaskFailed) and error.reason == "launch", repr(error)
    return str(error)
