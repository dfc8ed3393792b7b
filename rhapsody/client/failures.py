"""Exceptions to failures where they are raised, and back where they are caught."""

import os
import pickle
import signal
import traceback
from contextlib import suppress

from rhapsody.client import pickling
from rhapsody.errors import DependencyFailed, ServiceUnavailable, SpecError, TaskFailed
from rhapsody.journal import segments
from rhapsody.messages.allocation import Place
from rhapsody.messages.values import Failure, Reason

_MOST_TEXT = 16_000


def printable(text: str) -> str:
    """Short enough for the journal, and free of the lone surrogates that stand for undecodable file names."""
    if len(text) > _MOST_TEXT:
        text = f"{text[: _MOST_TEXT // 2]} [...] {text[-_MOST_TEXT // 2 :]}"
    return text.encode(errors="backslashreplace").decode()


def summary(error: BaseException) -> str:
    return printable(traceback.format_exception_only(error)[0].strip())


def mishap(reason: Reason, what: str, error: BaseException) -> Failure:
    """A failure of ours that an exception caused."""
    return Failure(reason, f"{what}: {summary(error)}", printable("".join(traceback.format_exception(error))))


def raised(error: BaseException, place: Place) -> Failure:
    """The user's own exception, whole if it survives pickling and as text if not."""
    if isinstance(error, SystemExit):
        # Raised again in the script, this would end it, perhaps with 0.
        code = error.code if isinstance(error.code, int) else int(error.code is not None)
        return Failure("exit", printable(f"called sys.exit({error.code!r})"), returncode=code)
    from tblib import pickling_support

    text = printable("".join(traceback.format_exception(error)))
    try:
        pickling_support.install(error)
        pickled = pickling.dumps(error)
        pickle.loads(pickled)
        blob = segments.to_blob(place.run_dir, place.node, pickled)
    except Exception as cause:
        return Failure("serialization", f"raised {summary(error)}, which cannot be pickled: {summary(cause)}", text)
    return Failure("raised", f"raised {summary(error)}", text, exception=blob)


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
            except Exception as cause:
                return TaskFailed(f"{text}\nIt cannot be unpickled here: {summary(cause)}", "serialization")
            return error
        case "dependency":
            return DependencyFailed(text)
        case "unfit":
            return SpecError(text)
        case "unavailable":
            return ServiceUnavailable(text, service)
    return TaskFailed(text, failure.reason, failure.returncode)
