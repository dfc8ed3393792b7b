"""`Service`."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Self

from pydantic import AfterValidator, Field, field_validator, model_validator

from rhapsody.specs.base import Count, FrozenDict, Positive, Seconds
from rhapsody.specs.resources import Environment, Resources


class Service(Resources, Environment):
    """A model that stays loaded in replicas and answers calls in batches. See docs/services.md."""

    name: str
    model: Callable[..., Any] | str
    args: tuple[Any, ...] = ()
    kwargs: Annotated[dict[str, Any], AfterValidator(FrozenDict)] = Field(default_factory=FrozenDict)
    replicas: Positive = 1
    max_batch: Positive = 32
    restarts: Count = 3
    start_timeout: Seconds = 600.0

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
        elif not isinstance(model, type):
            raise ValueError(f"give a class or 'module:Class', not {model!r:.80}. Each replica builds its own")
        elif not any("__call__" in vars(base) for base in model.__mro__):
            raise ValueError(f"{model.__name__} needs a __call__ that maps a list of inputs to a list of outputs")
        return model

    @model_validator(mode="after")
    def _one_process(self) -> Self:
        if self.ranks or self.mpi:
            raise ValueError("a model's replica is one process, so it takes neither ranks nor mpi")
        return self
