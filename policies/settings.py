"""Reading what users give to a policy."""

from math import inf

from rhapsody.errors import SpecError
from rhapsody.specs.units import parse_duration


def seconds_of(name: str, value: float | str) -> float:
    try:
        seconds = parse_duration(value) if isinstance(value, str) else value
    except ValueError as error:
        raise SpecError(f"{name}: {error}") from None
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds < inf:
        raise SpecError(f"{name} takes seconds, not {value!r:.80}")
    return seconds
