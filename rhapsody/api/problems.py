"""A request that is refused: with the field at fault, and the fix."""

import re

from msgspec import Struct

from rhapsody.workflow.data import BadField

_MOST_CHARACTERS = 1500
_SENTENCE_ENDS = re.compile(r"(?<=[.?])\s+(?=[A-Z])")


class Explanation(Struct, omit_defaults=True):
    code: int
    field: str
    message: str
    """The field, the cause and the fix."""
    fix: str
    pickle: bytes | None = None
    """The exception that a model raised, for `rh.connect`."""


class ErrorReply(Struct):
    error: Explanation


class Problem(Exception):
    def __init__(self, status: int, field: str, cause: str, fix: str = "") -> None:
        """Without a `fix`, that is all after the first sentence of `cause`."""
        if not fix:
            cause, fix = [*_SENTENCE_ENDS.split(cause.strip(), 1), ""][:2]
        field = _bounded(field, 200)
        fix = _bounded(fix or f"Change {field}, and send the request again").rstrip(".")
        fix += "" if fix.endswith("?") else "."
        cause = _bounded(cause).removeprefix(f"{field.rpartition('.')[2]}: ").rstrip(".")
        self.explanation = Explanation(status, field, f"{field}: {cause}. {fix}", fix)
        super().__init__(self.explanation.message)


def invalid(error: BadField) -> Problem:
    return Problem(422, error.field or "body", error.cause)


def run_has_ended() -> Problem:
    return Problem(503, "run", "no job serves this directory now", "Send the request again when the next has started")


def _bounded(text: str, most: int = _MOST_CHARACTERS) -> str:
    return (text if len(text) <= most else f"{text[:most]}...").encode(errors="replace").decode()
