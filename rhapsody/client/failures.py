"""Exceptions to failures where they are raised, and back where they are caught."""

import os
import signal
import traceback
from contextlib import suppress

from rhapsody.client import pickling
from rhapsody.client.nesting import TooDeep, with_room
from rhapsody.errors import DependencyFailed, ServiceUnavailable, SpecError, TaskFailed
from rhapsody.journal import segments
from rhapsody.messages.allocation import Place
from rhapsody.messages.values import INLINE_LIMIT, Blob, Failure, Reason, Stored

_MOST_TEXT = 16_000
_LEAST_INLINE = 1024


def printable(text: str) -> str:
    """Short enough for the journal, and free of the lone surrogates that stand for undecodable file names."""
    if len(text) > _MOST_TEXT:
        text = f"{text[: _MOST_TEXT // 2]} [...] {text[-_MOST_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def summary(error: BaseException) -> str:
    if isinstance(error, TooDeep | pickling.TooLarge):
        return str(error)
    if isinstance(error, SyntaxError):  # whose usual form starts with its place
        return printable(f"{type(error).__name__}: {error}")
    return printable(traceback.format_exception_only(error)[0].strip())


def mishap(reason: Reason, what: str, error: BaseException) -> Failure:
    """A failure of ours that an exception caused."""
    return Failure(reason, f"{what}: {summary(error)}", _traceback_of(error))


def returned(value: object, place: Place, ranks: int) -> Blob | Failure:
    """A function's result. Its ranks share what may pass through the controller."""
    inline = max(INLINE_LIMIT // ranks, _LEAST_INLINE) if ranks else INLINE_LIMIT
    try:
        return pickling.dump_blob(value, place.run_dir, place.node, inline)
    except OSError as error:
        reason: Reason = "shutdown" if segments.is_full(error) else "serialization"
        return mishap(reason, "returned a value that could not be stored", error)
    except Exception as error:
        return mishap("serialization", "returned a value that cannot be pickled", error)


def raised(error: BaseException, place: Place) -> Failure:
    """The user's own exception, whole if it survives pickling and as text if not."""
    if isinstance(error, SystemExit):
        # Raised again in the script, this would end it, perhaps with 0.
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
        return Failure("exit", printable(f"called sys.exit({error.code!r})"), returncode=code)
    text, what = _traceback_of(error), f"raised {summary(error)}"
    try:
        blob = _dump_exception(error, text, place)
        pickling.load_blob(blob, place.run_dir)
    except Exception as cause:
        trouble = "could not be stored" if isinstance(cause, OSError) else "cannot be pickled"
        return Failure("serialization", f"{what}, which {trouble}: {summary(cause)}", text)
    return Failure("raised", what, text, exception=blob)


def _traceback_of(error: BaseException) -> str:
    return printable("".join(traceback.format_exception(error)))


def _dump_exception(error: BaseException, text: str, place: Place) -> Blob:
    from tblib import pickling_support

    try:
        with_room(pickling_support.install, error)
        return pickling.dump_blob(error, place.run_dir, place.node)
    except TooDeep:
        # Tracebacks and causes are linked lists, and runaway recursion makes them long.
        error.__traceback__ = error.__cause__ = error.__context__ = None
        error.add_note(text)
        return pickling.dump_blob(error, place.run_dir, place.node)


def is_slow_to_load(failure: Failure) -> bool:
    """Whether `to_exception` should stay off a thread that others wait for."""
    return isinstance(failure.exception, Stored) and segments.size_of(failure.exception) > 1 << 20


def ended(returncode: int, where: str) -> Failure:
    """A process that exited, or that the signal `-returncode` killed."""
    if returncode >= 0:
        return Failure("exit", f"exited with code {returncode} {where}", returncode=returncode)
    name = f"signal {-returncode}"
    with suppress(ValueError):
        name = signal.Signals(-returncode).name
    return Failure("signal", f"was killed by {name} {where}", returncode=returncode)


def to_exception(failure: Failure, subject: str, run_dir: str, service: str = "") -> BaseException:
    text = os.linesep.join(filter(None, [f"{subject} {failure.message}", failure.detail]))
    match failure.reason:
        case "raised" if failure.exception is not None:
            try:
                error: BaseException = pickling.load_value(failure.exception, run_dir)
            except (Exception, SystemExit) as cause:
                return TaskFailed(f"{text}\nIt cannot be unpickled here: {summary(cause)}", "serialization")
            return error
        case "dependency":
            return DependencyFailed(text)
        case "unfit":
            return SpecError(text)
        case "unavailable":
            return ServiceUnavailable(text, service)
    return TaskFailed(text, failure.reason, failure.returncode)
