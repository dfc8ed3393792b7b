"""Copies what tasks `stage` to this node's own disk."""

import getpass
import os
import re
import shutil
import subprocess
from contextlib import suppress
from functools import partial
from tempfile import mkdtemp

from rhapsody.errors import RhapsodyError
from rhapsody.messages.allocation import Place
from rhapsody.node import enforce
from rhapsody.node.surroundings import bounded
from rhapsody.node.surroundings.once import once

VARIABLE = "RHAPSODY_SCRATCH"
_VISIBLE = "files"


def staged(paths: tuple[str, ...], workdir: str, place: Place) -> dict[str, str]:
    """Blocks until the copies are whole, and gives the variable that names their folder."""
    if not paths:
        return {}
    disk = once(place.scratch, "disk", partial(_make_folder, place))
    for path in paths:
        source = os.path.abspath(os.path.join(workdir, path))
        name = os.path.basename(source)
        first = once(place.scratch, ("stage", name), partial(_copy, source, disk, place))
        if first != source and os.path.realpath(first) != os.path.realpath(source):
            raise RhapsodyError(
                f"{source} cannot be staged on {place.node}, where {first} is ${VARIABLE}/{name} already. "
                "Rename one of them, or stage a folder that holds both"
            )
    return {VARIABLE: os.path.join(disk, _VISIBLE)}


def _make_folder(place: Place) -> str:
    """It is new, so all that is in it is ours to remove. The keeper finds it by a link."""
    parent = _local_disk(place)
    folder = os.path.join(parent, f"{os.path.basename(place.scratch)}-staged")
    try:
        os.makedirs(parent, exist_ok=True)
        try:
            os.mkdir(folder, 0o700)  # the same path on every node, so that ranks can pass it on
        except FileExistsError:  # the nodes share this disk
            folder = mkdtemp(prefix=f"{folder}-")
        try:
            os.symlink(folder, os.path.join(place.scratch, "staged"))
        except OSError:
            os.rmdir(folder)
            raise
        os.mkdir(os.path.join(folder, _VISIBLE))
    except OSError as error:
        raise RhapsodyError(
            f"nothing can be staged in {parent} on {place.node}: {error.strerror}. "
            f"Name a local disk in {'the site profile' if place.site.local_disk else 'TMPDIR'}"
        ) from None
    return folder


def _local_disk(place: Place) -> str:
    env = enforce.inherited_environment(place)

    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if found := env.get(name) or (name == "USER" and getpass.getuser()):
            return found
        raise RhapsodyError(f"the site's local disk is {place.site.local_disk}, but {place.node} has no ${name}")

    return os.path.abspath(
        re.sub(r"\$(?:(\w+)|\{(\w+)\})", value, place.site.local_disk) or env.get("TMPDIR") or "/tmp"
    )


def _copy(source: str, disk: str, place: Place) -> str:
    """Aside and then renamed, so that nobody sees a part. In a process, which the end of the run can stop."""
    what, name = f"staging {source} in {os.path.dirname(disk)} on {place.node}", os.path.basename(source)
    target, env = os.path.join(disk, _VISIBLE, name), enforce.run_environment(place) | {"LC_ALL": "C"}
    if not os.path.exists(source):
        raise RhapsodyError(f"{source} cannot be staged, since it does not exist on {place.node}")
    if os.path.lexists(target):
        raise RhapsodyError(f"{source} cannot be staged on {place.node}, where a task has made ${VARIABLE}/{name}")
    aside = ""
    try:
        aside = mkdtemp(dir=disk)
        try:
            argv = ["cp", "-RL", "--preserve=timestamps", "--", source, aside]
            code, printed = bounded.run(what, argv, env, "/", while_it_works=True)
        finally:
            # What is in a read-only folder could not be removed.
            subprocess.run(["chmod", "-R", "u+rwX", aside], env=env, capture_output=True)
        if code:
            causes = printed.decode(errors="replace").strip().splitlines() or [f"cp ended with {code}"]
            raise RhapsodyError(f"{what} failed: {causes[0]}")
        os.rename(os.path.join(aside, name), target)
    except OSError as error:
        raise RhapsodyError(f"{what} failed: {error}") from None
    finally:
        with suppress(OSError):
            shutil.rmtree(aside)
    return source
