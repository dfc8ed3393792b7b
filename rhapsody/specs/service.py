"""`Service`."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from rhapsody import plugins
from rhapsody.specs.base import Count, FrozenDict, Positive, Seconds
from rhapsody.specs.resources import Environment, Resources


class Service(Resources, Environment):
    """Replicas that keep a model loaded (docs/services.md), or are the workers of a `runtime` (docs/pools.md)."""

    name: str
    model: Callable[..., Any] | str | None = None
    runtime: Literal["dask", "ray"] | None = None
    args: tuple[Any, ...] = ()
    kwargs: Annotated[dict[str, Any], AfterValidator(FrozenDict)] = Field(default_factory=FrozenDict)
    replicas: Positive = 1
    max_batch: Positive = 32
    restarts: Count = 3
    start_timeout: Seconds = 600.0
    resume: bool | None = None

    if TYPE_CHECKING:

        def __init__(self, name: str = ..., **fields: Any) -> None: ...
    else:

        def __init__(self, name=None, **fields):
            super().__init__(**fields if name is None else {"name": name, **fields})

    @field_validator("name")
    @classmethod
    def _usable_as_file_name(cls, name: str) -> str:
        if not re.fullmatch(r"\w[\w.-]{0,63}", name):
            raise ValueError(f"{name!r} will not do. Use up to 64 letters, digits, '_', '-' and '.'")
        return name

    @field_validator("model", mode="before")
    @classmethod
    def _class_or_its_path(cls, model: object) -> object:
        if isinstance(model, str):
            if not re.fullmatch(r"[\w.]+:[\w.]+", model):
                raise ValueError(f"{model!r} is not of the form 'module:Class'")
        elif model is None:
            pass
        elif not isinstance(model, type):
            raise ValueError(f"give a class or 'module:Class', not {model!r:.80}. Each replica builds its own")
        elif not any("__call__" in vars(base) for base in model.__mro__):
            raise ValueError(f"{model.__name__} needs a __call__ that maps a list of inputs to a list of outputs")
        return model

    @model_validator(mode="after")
    def _one_process(self) -> Self:
        if self.ranks or self.mpi:
            raise ValueError("a replica is one process, so it takes neither ranks nor mpi")
        return self

    @model_validator(mode="after")
    def _model_or_pool(self) -> Self:
        if self.runtime is None:
            if self.model is None:
                raise ValueError("model is required, unless runtime='dask' or runtime='ray' makes this a pool")
            return self
        given: dict[str, object] = {"model": self.model, "args": self.args, "kwargs": self.kwargs}
        given["max_batch"] = "max_batch" in self.model_fields_set
        if field := next(filter(given.get, given), None):
            raise ValueError(f"a pool's replicas are {self.runtime.title()} workers, so it takes no {field}")
        if self.name in plugins.installed("runtimes"):
            raise ValueError(f"a pool cannot be named {self.name!r}: to a task, that is an installed runtime")
        return self
