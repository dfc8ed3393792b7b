"""What a task's `setup` lines do to its environment. Bash runs them once on each node."""

import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory

from rhapsody.errors import RhapsodyError
from rhapsody.messages.allocation import Place
from rhapsody.node import enforce
from rhapsody.node.surroundings import bounded, limits
from rhapsody.node.surroundings.once import once
from rhapsody.node.surroundings.stage import staged

Changes = dict[str, str | None]
"""Variables, of which those that are None are removed."""
Effect = tuple[Changes, list[str]]
"""With what must go in front of a command, so that it has setup's limits."""

_OF_THE_SHELL = ("_", "SHLVL", "PWD", "OLDPWD")
# Not `set -e`, under which the scripts of conda, Spack and oneAPI fail: only the user's own lines are checked.
_PROLOGUE = r"""
if ! declare -F module >/dev/null; then
    module() {
        unset -f module ml
        local init -
        set +eu
        for init in ${MODULESHOME:+"$MODULESHOME/init/bash"} /etc/profile.d/{*lmod,*modules}.sh \
            {/usr/share,/opt/cray/pe,/opt/apps}/lmod/lmod/init/{profile,bash} /usr/share/[Mm]odules/init/bash; do
            [[ -r $init ]] && source "$init"
            declare -F module >/dev/null && break
        done
        module "$@"
    }
    ml() { module --version &>/dev/null; ml "$@"; }
fi
trap '_rhapsody_code=$?; [[ ${BASH_SOURCE[0]-} ]] || exit $_rhapsody_code' ERR
"""


def evaluate(
    setup: tuple[str, ...], env: tuple[tuple[str, str], ...], workdir: str, place: Place, stage: tuple[str, ...] = ()
) -> dict[str, str]:
    """All that a task sees on this node, but for what its grant sets. Blocks, and raises `RhapsodyError`."""
    env += tuple(staged(stage, workdir, place).items())
    before = enforce.run_environment(place) | dict(env)
    return changed(before, effect(setup, env, workdir, place)[0])


def effect(setup: tuple[str, ...], env: tuple[tuple[str, str], ...], workdir: str, place: Place) -> Effect:
    """The changes spare the grant's variables and `env`, so they can be applied last."""
    if not setup:
        return {}, []
    return once(place.scratch, ("setup", setup, env, workdir), lambda: _effect(setup, dict(env), workdir, place))


def changed(env: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**env, **changes}.items() if value is not None}


def _effect(setup: tuple[str, ...], given: dict[str, str], workdir: str, place: Place) -> Effect:
    before = enforce.run_environment(place) | given
    after, wrapper = _run(setup, before, workdir, place)
    names = {name for name, _ in before.items() ^ after.items()} - {*_OF_THE_SHELL, *enforce.OF_THE_GRANT}
    kept = (name for name in names if name not in given or _extends(after.get(name), given[name]))
    return {name: after.get(name) for name in kept}, wrapper


def _extends(value: str | None, given: str) -> bool:
    """Whoever gives a PYTHONPATH and loads a module that adds to it wants both."""
    return value is not None and set(given.split(os.pathsep)) <= set(value.split(os.pathsep))


def _run(setup: tuple[str, ...], env: dict[str, str], workdir: str, place: Place) -> tuple[dict[str, str], list[str]]:
    what = f"setup on {place.node}"
    try:
        with TemporaryDirectory(dir=place.scratch) as folder:
            reached, result = Path(folder, "reached"), Path(folder, "result")
            argv = [shutil.which("bash") or "/bin/bash", "--norc", "-c", _script(setup, reached, result), "setup"]
            code, printed = bounded.run(what, argv, env | {"PWD": workdir}, workdir)
            if not code and result.exists():
                report, *variables = os.fsdecode(result.read_bytes()).split("\0")
                after = {name: value for name, _, value in (entry.partition("=") for entry in variables) if name}
                return after, limits.wrapper(Path(limits.REPORT).read_text(), report)
            line = setup[int(reached.read_text()) if reached.exists() else 0]
    except OSError as error:
        raise RhapsodyError(f"{what} could not run: {error}") from None
    how = f"failed with code {code}" if code else "left the shell, by exit or exec,"
    raise RhapsodyError(f"{what} {how} in {line!r:.200}{bounded.last_words(printed)}")


def _script(setup: tuple[str, ...], reached: Path, result: Path) -> str:
    lines = [
        f"builtin echo {number} >|{shlex.quote(str(reached))}; eval {shlex.quote(line)}"
        for number, line in enumerate(setup)
    ]
    report = f"""builtin printf '%s\\0' "$(<{limits.REPORT})"; /usr/bin/env -0"""
    return "\n".join([_PROLOGUE, *lines, f"{{ {report}; }} >|{shlex.quote(str(result))}"])
