"""Turns what is submitted into templates."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from weakref import finalize

from msgspec import msgpack

from rhapsody import plugins
from rhapsody.client import failures
from rhapsody.client.digest import atoms_as_bytes, hash_bytes
from rhapsody.client.snapshot import Snapshot, Snapshots
from rhapsody.errors import SpecError
from rhapsody.messages.tasks import Template
from rhapsody.submitting.cwd import cwd

if TYPE_CHECKING:
    from rhapsody.specs.task import Task

_PLAIN = hash_bytes(atoms_as_bytes((0, 0, None, None)))


@dataclass(slots=True)
class Prepared:
    template: Template
    identity: bytes
    """What the template adds to a key, without its ranks and streams: a sandbox goes on at another size."""
    key_prefix: bytes
    series_prefix: bytes
    """For a task that has ranks or streams, the `key_prefix` that it would have without them."""
    executable_found: bool = False
    watched: bool = False
    """Whoever submits these raises the first failure, and drops the other futures."""


class Templates:
    def __init__(self, snapshots: Snapshots) -> None:
        self.snapshots = snapshots
        self._of_spec: dict[int, tuple[Snapshot | None, str, Prepared]] = {}

    def of_callable(self, function: Callable[..., Any]) -> Prepared:
        snapshot, folder = self.snapshot(function), cwd()
        prepared: Prepared | None = snapshot.derived.get(folder)
        if prepared is None:
            template = Template(name_of(function), "workers", folder, function=snapshot.code)
            prepared = snapshot.derived[folder] = _prepare(template, snapshot)
            prepared.watched = getattr(function, "__module__", None) == "dask.local"
        return prepared

    def of_spec(self, spec: "Task", function: Callable[..., Any] | None) -> Prepared:
        snapshot, folder = self.snapshot(function) if function else None, cwd()
        known = self._of_spec.get(id(spec))
        if known and known[0] is snapshot and known[1] == folder:
            return known[2]
        if known is None:
            finalize(spec, self._of_spec.pop, id(spec), None)
        # The shell's own name comes first, so that arguments start at $1.
        command = ("bash", "-c", spec.shell, "bash") if spec.shell else spec.command or ()
        runtime, pool = route(spec)
        template = Template(
            name=spec.name
            or (name_of(function) if function else "shell" if spec.shell else os.path.basename(command[0])),
            runtime=runtime,
            pool=pool,
            workdir=os.path.normpath(os.path.join(folder, os.path.expanduser(spec.workdir or ""))),
            shape=spec._shape(),
            function=snapshot.code if snapshot else None,
            command=command,
            env=tuple(sorted(spec.env.items())),
            mpi=spec.mpi,
            inputs=tuple(map(os.path.expanduser, spec.inputs)),
            files=tuple(sorted(spec.files.items())),
            outputs=spec.outputs,
            stdout=spec.stdout,
            stderr=spec.stderr,
            retries=spec.retries,
            timeout=spec.timeout,
            priority=spec.priority,
            estimate=spec.estimate,
            setup=spec.setup,
            container=spec.container,
            stage=tuple(map(os.path.expanduser, spec.stage)),
            restart=spec.restart._plan() if spec.restart else None,
            resume=spec.resume,
        )
        prepared = _prepare(template, snapshot, spec.sandbox)
        self._of_spec[id(spec)] = (snapshot, folder, prepared)
        return prepared

    def snapshot(self, function: Callable[..., Any], name: str = "") -> Snapshot:
        try:
            return self.snapshots.of_callable(function)
        except OSError:
            raise  # from storing a large value, which is not the caller's mistake
        except Exception as error:
            what = f"{name or name_of(function)!r}, or something that it refers to,"
            raise SpecError(f"{what} cannot be pickled: {failures.summary(error)}") from error


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def route(spec: "Task") -> tuple[str, str | None]:
    """The runtime, and the pool if `runtime` names one."""
    usual = plugins.usual_runtime(spec.function is not None, bool(spec.ranks))
    if spec.runtime is None or spec.runtime == usual:
        return usual, None
    if spec.runtime != "torch" and plugins.is_built_in("runtimes", spec.runtime):
        raise SpecError(f"runtime {spec.runtime!r} is Rhapsody's own for another kind of work. Leave runtime unset")
    if spec.runtime in plugins.installed("runtimes"):
        return spec.runtime, None
    if spec.function is None or spec.ranks:
        others = (name for name in plugins.installed("runtimes") if not plugins.is_built_in("runtimes", name))
        raise SpecError(
            f"no runtime {spec.runtime!r} is installed, and a pool of that name would take only functions without "
            f"ranks. Leave runtime unset, or give {' or '.join(map(repr, ['torch', *sorted(others)]))}"
        )
    if spec.setup or spec.container or spec.stage:
        raise SpecError(f"a task in pool {spec.runtime!r} takes no setup, container or stage. Give it to the pool")
    return "pool-tasks", spec.runtime


def _prepare(template: Template, snapshot: Snapshot | None, sandbox: bool = False) -> Prepared:
    template.keyed = snapshot is None or snapshot.fingerprint.certain
    try:
        template.digest = hash_bytes(msgpack.encode(template))
    except UnicodeEncodeError as error:
        raise SpecError(f"task {template.name!r} holds text that is not valid Unicode: {error.object!r:.80}") from None
    code = snapshot.fingerprint.key if snapshot else template.command
    fields = (
        code,
        template.name,
        template.env,
        template.mpi,
        template.setup,
        template.container,
        template.stage,
        template.files,
        template.inputs,
        template.workdir,
        sandbox,
    )
    identity = hash_bytes(atoms_as_bytes(fields))
    shape = template.shape
    rest = hash_bytes(atoms_as_bytes((shape.ranks, shape.most_ranks, template.stdout, template.stderr)))
    return Prepared(template, identity, identity + rest, b"" if rest == _PLAIN else identity + _PLAIN)
