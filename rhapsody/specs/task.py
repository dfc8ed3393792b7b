"""`Task` and the `task` decorator."""

from collections.abc import Callable
from concurrent.futures import Future
from pathlib import PurePath
from typing import TYPE_CHECKING, Annotated, Any, Self, overload

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rhapsody.errors import SpecError
from rhapsody.specs.base import Command, Count, FrozenDict, Name, Paths, Seconds, Whole, one_or_many
from rhapsody.specs.resources import Environment, Resources
from rhapsody.specs.restart import Restart


class Task(Resources, Environment):
    """An immutable template for a function, a command or a shell script. See docs/tasks.md."""

    function: Callable[..., Any] | None = None
    command: Command | None = None
    shell: Name | None = None
    name: Name | None = None
    workdir: Name | None = None
    sandbox: bool = False
    inputs: Paths = ()
    files: Annotated[dict[Name, str], AfterValidator(FrozenDict)] = Field(default_factory=FrozenDict)
    outputs: Paths = ()
    stdout: Name | None = None
    stderr: Name | None = None
    after: Annotated[tuple[Future, ...], BeforeValidator(one_or_many)] = ()  # type: ignore[type-arg]
    retries: Count = 0
    timeout: Seconds | None = None
    priority: Whole = 0
    estimate: Seconds | None = None
    resume: bool | None = None
    restart: Restart | None = None
    runtime: Name | None = None

    if TYPE_CHECKING:
        # The fields take more than they hold: lists, paths and sizes as text.
        def __init__(self, **fields: Any) -> None: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the function here and now, as if it were not decorated."""
        if self.function is None:
            raise SpecError("only a function task can be called. Pass this one to Session.submit")
        return self.function(*args, **kwargs)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        kinds = [kind for kind in ("function", "command", "shell") if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError(f"give exactly one of function, command and shell, not {' and '.join(kinds) or 'none'}")
        if self.cores == 0:
            raise ValueError("cores: a task needs at least 1. Only a service may take 0")
        if self.runtime == "torch" and (not self.ranks or self.mpi):
            raise ValueError("runtime='torch' needs ranks, and takes no mpi, since it starts them itself")
        if self.restart and self.function:
            raise ValueError("restart is for a command or shell task. A function looks at rh.context().stopping")
        if self.files and not self.sandbox:
            raise ValueError("files are written to the task's own folder, so they need sandbox=True")
        if self.sandbox:
            self._check_sandbox_names()
        return self

    def _check_sandbox_names(self) -> None:
        owners: dict[str, str] = {}
        for path in self.inputs:
            name = PurePath(path).name
            if name in ("", ".."):
                raise ValueError(f"inputs: {path!r} has no name to be linked under")
            if owners.setdefault(name, path) != path:
                raise ValueError(f"inputs: {owners[name]!r} and {path!r} would both be linked as {name!r}")
        for name in self.files:
            parts = PurePath(name).parts
            if not parts or parts[0] == "/" or ".." in parts:
                raise ValueError(f"files: {name!r} is not a path inside the sandbox")
            if parts[0] in owners:
                raise ValueError(f"files: {name!r} would be written over the input {owners[parts[0]]!r}")


@overload
def task(function: Callable[..., Any], /, **fields: Any) -> Task: ...
@overload
def task(**fields: Any) -> Callable[[Callable[..., Any]], Task]: ...
def task(function: Callable[..., Any] | None = None, /, **fields: Any) -> Task | Callable[[Callable[..., Any]], Task]:
    """Makes a function a `Task`: `@rh.task`, or `@rh.task(ranks=4)` with any of its fields."""
    if function is None:
        return lambda function: Task(function=function, **fields)
    return Task(function=function, **fields)
