"""Prepares surroundings on this node: `stage` first, then `setup`, then the `container`."""

import asyncio
import os
import re
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from rhapsody.client import failures
from rhapsody.client.import_path import INHERITED
from rhapsody.errors import RhapsodyError
from rhapsody.messages.allocation import Place, Slot
from rhapsody.messages.surroundings import Surroundings
from rhapsody.messages.values import Failure
from rhapsody.node import enforce
from rhapsody.node.surroundings import bounded, container, interpreter, setup, stage
from rhapsody.node.surroundings.container import Container
from rhapsody.node.surroundings.once import once

Result = TypeVar("Result")

# The image's own PYTHONPATH is known only inside it.
_IMAGES_PYTHON = 'export PYTHONPATH="$0${PYTHONPATH:+:$PYTHONPATH}"; exec python3 "$@"'


@dataclass(frozen=True)
class Preparation:
    surroundings: Surroundings
    changes: setup.Changes
    wrapper: list[str]
    container: Container | None
    python: str | None
    """What runs the work in place of our Python, or None if the work is a command."""

    def apply(self, env: Mapping[str, str]) -> dict[str, str]:
        return setup.changed(env, self.changes)

    def command(
        self, argv: list[str], env: Mapping[str, str], folder: str = "/", gpu_mask: str = ""
    ) -> tuple[list[str], dict[str, str]]:
        """Turns what would start the work into what starts it in its surroundings. `env` has been through `apply`."""
        argv, env = self._unwrapped(argv, env, folder, gpu_mask)
        return [*self.wrapper, *argv], env

    def _unwrapped(
        self, argv: list[str], env: Mapping[str, str], folder: str, gpu_mask: str
    ) -> tuple[list[str], dict[str, str]]:
        if self.python is None:
            return self.container.command(argv, env, folder, gpu_mask) if self.container else (argv, dict(env))
        env = {**env, INHERITED: os.pathsep.join(sys.path)}
        if self.container:
            startup, loan = interpreter.loan(container.LENT)
            argv = ["/bin/sh", "-c", _IMAGES_PYTHON, startup, *argv[1:]]
            return self.container.command(argv, env | loan, folder, gpu_mask, interpreter.lent())
        if self.python != sys.executable:
            startup, loan = interpreter.loan()
            env |= loan | {"PYTHONPATH": os.pathsep.join(filter(None, (startup, env.get("PYTHONPATH"))))}
        return [self.python, *argv[1:]], env


def prepare(wanted: Surroundings, place: Place, program: str | None = None) -> Preparation:
    """For a command's `program`, or else for Python. Blocks, and raises `RhapsodyError` or `OSError`."""
    if not os.path.isdir(wanted.workdir):
        raise RhapsodyError(f"the workdir {wanted.workdir} does not exist on {place.node}")
    staged = stage.staged(wanted.stage, wanted.workdir, place)
    given = (*wanted.env, *staged.items())
    changes, wrapper = setup.effect(wanted.setup, given, wanted.workdir, place)
    changes = staged | changes
    before = enforce.run_environment(place) | dict(given)
    env = setup.changed(before, changes)
    image = container.find(wanted, env, place) if wanted.container else None
    python = None if program is not None else "python3" if image else interpreter.chosen(before, env)
    preparation = Preparation(wanted, changes, wrapper, image, python)
    if python not in (None, sys.executable):
        once(place.scratch, ("python", python, image and image.image), lambda: _check_python(preparation, env, place))
    elif image and program is not None:
        once(place.scratch, ("program", program, image.image), lambda: _check_image(preparation, program, env, place))
    return preparation


def _check_python(preparation: Preparation, env: dict[str, str], place: Place) -> None:
    image = preparation.container
    what = f"python3 in {image.image}" if image else f"{preparation.python}, which setup puts on PATH,"
    code, printed = bounded.run(what, *preparation.command([sys.executable, "-c", interpreter.ASK_VERSION], env), "/")
    if code or not (found := re.search(rb"version (\d+\.\d+)\.", printed)):
        raise RhapsodyError(f"{what} does not run on {place.node}{bounded.last_words(printed)}")
    if (version := found[1].decode()) != interpreter.VERSION:
        raise RhapsodyError(
            f"{what} is Python {version}, but the script runs on {interpreter.VERSION}, and functions cannot pass "
            "between versions. Use the same version for both, or make this work a command"
        )


def _check_image(preparation: Preparation, program: str, env: dict[str, str], place: Place) -> None:
    """Apptainer's own failures would look like the program's exit code 255."""
    assert preparation.container
    what = f"the image {preparation.container.image}"
    # A path may lead to a file in the task's sandbox, which is not there yet.
    look = ["/bin/sh", "-c", 'command -v "$0" || exit 3', "sh" if os.sep in program else program]
    code, printed = bounded.run(what, *preparation.command(look, env), "/")
    if code == 3:
        raise RhapsodyError(f"there is no executable {program!r} on the PATH of {what}")
    if code:
        raise RhapsodyError(f"{what} does not run on {place.node}{bounded.last_words(printed)}")


def mask_of(slot: Slot | None) -> str:
    return slot.gpu_mask if slot and slot.gpus else ""


def as_failure(error: Exception) -> Failure:
    cause, _, detail = failures.printable(str(error)).partition("\n")
    return Failure("launch", f"could not start: {cause}", detail)


async def in_background(work: Callable[[], Result]) -> Result | Failure:
    """On a thread of its own: a long copy must hold up neither the loop's few threads nor the end of the run."""
    done: Future[Result | Failure] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except (RhapsodyError, OSError) as error:
            done.set_result(as_failure(error))
        except BaseException as error:
            done.set_exception(error)

    done.set_running_or_notify_cancel()
    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(done)
