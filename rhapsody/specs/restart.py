"""`Restart`."""

from signal import Signals
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import BeforeValidator, field_validator

from rhapsody.messages.tasks import RestartPlan
from rhapsody.specs.base import Name, Seconds, Spec, Text, split_words


class Restart(Spec):
    """How an unmodified program stops, and how it goes on. See docs/walltime.md."""

    signal: int | None = None
    stop_file: Name | None = None
    grace: Seconds = 60.0
    when: Name
    args: Annotated[tuple[Text, ...], BeforeValidator(split_words)]
    progress: Name | None = None

    if TYPE_CHECKING:

        def __init__(self, **fields: Any) -> None: ...

    @field_validator("signal", mode="before")
    @classmethod
    def _number_of_signal(cls, signal: object) -> int | None:
        if signal is None:
            return None
        text = str(signal).strip().upper()
        try:
            return int(Signals(int(text)) if text.isdecimal() else Signals[f"SIG{text.removeprefix('SIG')}"])
        except (KeyError, ValueError):
            raise ValueError(f"{signal!r} is not a signal. Give one such as 'SIGUSR1' or 'TERM'") from None

    def _plan(self) -> RestartPlan:
        return RestartPlan(self.when, self.args, self.signal, self.stop_file, self.grace, self.progress)
