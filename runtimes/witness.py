"""Takes note of the files and programs that an attempt is about to use."""

import os
from collections.abc import Iterable
from fnmatch import fnmatchcase
from time import monotonic

from msgspec import Struct

from rhapsody.client import stamps
from rhapsody.messages.allocation import Place
from rhapsody.messages.evidence import Evidence, Stamp
from rhapsody.messages.tasks import Attempt, Template
from rhapsody.node.search_path import locate, staged_folder
from rhapsody.runtimes import mentions

_SLOW_SECONDS, _KEPT_TIMES = 0.05, 20

_slow_stamps: dict[bytes, tuple[Stamp | None, float]] = {}


class Sighting(Struct, array_like=True):
    evidence: Evidence
    named: list[bytes] = []
    """The files that arguments name, which may turn out to be the task's own products."""
    mentioned: list[bytes] = []
    """The files that only a shell line names. One that the task changes was not an input."""

    def conclude(self) -> Evidence:
        evidence = self.evidence
        for path in self.mentioned:
            if stamps.stamp(path) != evidence.files[path]:
                del evidence.files[path]
        for path in self.named:
            if (left := stamps.stamp(path)) and left != evidence.files[path]:
                evidence.left[path] = left
        return evidence


def sight(template: Template, attempt: Attempt, arguments: tuple[object, ...], place: Place) -> Sighting:
    """Raises `RhapsodyError` if the task's `setup` or `stage` fails."""
    workdir, folder = os.fsencode(template.workdir), os.fsencode(attempt.sandbox or template.workdir)
    given, words, commands = mentions.of_command(template.command, template.env, arguments)
    named = stamps.of_files([*given, *stamps.names_in(arguments)], folder)
    mentioned = stamps.of_files(words, folder) if words else {}
    for line in template.setup:
        mentioned |= stamps.of_files(mentions.of_line(line, template.env).words, workdir)
    staged = staged_folder(template, place)
    if named or mentioned:
        named, mentioned = (_without_own(found, template, attempt, staged) for found in (named, mentioned))
    evidence = Evidence()
    if not template.container:
        for name in (b"python3",) if template.function and template.setup else commands:
            if (program := locate(name, template, place)) and not (staged and program.startswith(staged)):
                evidence.programs[name] = program
    declared = map(os.fsencode, filter(None, (*template.inputs, *template.stage, template.container)))
    for path in (*evidence.programs.values(), *(os.path.join(workdir, name) for name in declared)):
        if found := _stamp(path):
            evidence.files[path] = found
    sighting = Sighting(evidence, list(named.keys() - evidence.files.keys()))
    sighting.mentioned = list(mentioned.keys() - evidence.files.keys() - named.keys())
    evidence.files |= mentioned | named
    return sighting


def _stamp(path: bytes) -> Stamp | None:
    """A large folder is not walked for every task. An old stamp can only make a task run again."""
    began = monotonic()
    found, until = _slow_stamps.get(path, (None, 0.0))
    if began >= until:
        found = stamps.stamp(path)
        if (seconds := monotonic() - began) > _SLOW_SECONDS and os.path.isdir(path):
            _slow_stamps[path] = found, began + seconds * _KEPT_TIMES
    return found


def _without_own(
    found: dict[bytes, Stamp], template: Template, attempt: Attempt, staged: bytes | None
) -> dict[bytes, Stamp]:
    """Leaves out what the task is known to write."""
    plan, folder = template.restart, attempt.sandbox or template.workdir

    def paths(names: Iterable[str | None]) -> list[bytes]:
        return [os.fsencode(os.path.normpath(os.path.join(folder, name))) for name in names if name]

    own = paths([*template.outputs, template.stdout, template.stderr, attempt.sandbox])
    own += paths([plan.stop_file, plan.progress] if plan else [])
    inside, globs = tuple(path + b"/" for path in filter(None, [*own, staged])), paths([plan.when] if plan else [])
    return {
        path: stamp
        for path, stamp in found.items()
        if path not in own and not path.startswith(inside) and not any(fnmatchcase(path, glob) for glob in globs)
    }
