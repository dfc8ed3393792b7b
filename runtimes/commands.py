"""Runs a command, alone or under an MPI launcher, from inside a worker."""

import os
import subprocess
from collections.abc import Sequence

from rhapsody.client import failures
from rhapsody.client.argv import as_argument, missing_executable
from rhapsody.errors import SpecError
from rhapsody.messages.allocation import Place
from rhapsody.messages.tasks import Run
from rhapsody.messages.values import Exited, Failure
from rhapsody.node.enforce import slot_variables
from rhapsody.runtimes.leftovers import end_leftovers

_inherited = dict(os.environ)


def run_command(run: Run, args: Sequence[object], place: Place) -> Exited | Failure:
    template, folder = run.template, os.getcwd()
    env = _inherited | {"PWD": folder} | slot_variables(run.grant[0], template.env)
    try:
        argv = [*template.command, *map(as_argument, args)]
        if template.shape.ranks:
            from rhapsody.runtimes.mpi.launch import launch_command

            if missing := missing_executable(argv[0], env.get("PATH"), folder):
                return missing
            argv, env = launch_command(run, argv, env, place)
        # A group of its own, so that a script's `kill 0` spares the worker.
        returncode = subprocess.call(argv, env=env, process_group=0)
    except SpecError as error:
        return Failure("launch", f"could not start: {error}")
    except OSError as error:
        cause = f"could not start on {place.node}: {failures.summary(error)}"
        return missing_executable(argv[0], env.get("PATH"), folder) or Failure("launch", cause)
    end_leftovers(spare_idle=False)
    return failures.ended(returncode, f"on {place.node}") if returncode else Exited(0, folder)
