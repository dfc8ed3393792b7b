"""Which services a task has used, since its result holds only while they are the same."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rhapsody.messages.evidence import Evidence

of_running_task: "Callable[[], Evidence | None]" = lambda: None  # noqa: E731 (`rhapsody.context` replaces it)
begin_wait: Callable[[], tuple[int, int, bool]] = lambda: (0, 0, False)  # noqa: E731 (likewise)
"""Says that the running task may wait on the store, and gives its id, its rank, and whether it has other processes."""
see_stopping: Callable[[], object] = lambda: None  # noqa: E731 (likewise)
"""Says that the end of the job's time has cut the running task short."""


def note(service: str, doubt: str = "") -> bool:
    """Tells whether a task is there to take the note."""
    if (evidence := of_running_task()) is None:
        return False
    evidence.services[service] = b""
    if doubt:
        evidence.doubt = f"it {doubt} the service {service!r}"
    return True
