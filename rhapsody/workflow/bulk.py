"""What a `map` entry runs: a service's answers to the lines of one JSON Lines file, written to another."""

import os
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec import DecodeError, json

from rhapsody.client import failures
from rhapsody.client.stamps import stamp
from rhapsody.context import context
from rhapsody.errors import RhapsodyError, SpecError
from rhapsody.serving.formats import to_json
from rhapsody.specs.units import count

_REPORT_SECONDS = 30.0


def read_lines(file: str) -> Iterator[tuple[int, Any]]:
    """The number and value of each line that is not blank."""
    try:
        with open(file, encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if not line.isspace():
                    yield number, _value(line, file, number)
    except UnicodeDecodeError:
        raise SpecError(f"{file} is not UTF-8 text. Save it as UTF-8, and not compressed") from None
    except OSError as error:
        raise SpecError(f"cannot read {file}: {error.strerror}") from None


def _value(line: str, file: str, number: int) -> Any:
    try:
        return json.decode(line)
    except (DecodeError, ValueError, RecursionError) as error:
        fix = "Give each input a line of its own, with no comma behind it, and put text in double quotes"
        if "NaN" in line or "Infinity" in line:
            fix = "JSON has no NaN or Infinity. Write null"
        raise SpecError(f"{file}:{number}: {line.strip()!r:.60} is not one value: {error}. {fix}") from None


def map_file(service: str, source: str, target: str, return_exceptions: bool, window: int | None, records: bool) -> str:
    """Gives the path of the target, which appears when it is whole."""
    before = stamp(os.fsencode(source))
    total = sum(1 for _ in read_lines(source))  # a mistake shows before any answer is paid for
    target = os.path.abspath(target)
    numbers: deque[int] = deque()

    def inputs() -> Iterator[Any]:
        for number, value in read_lines(source):
            numbers.append(number)
            yield value

    handle = context().service(service)
    outputs = handle._map(inputs(), True, window, recorded_as=target if records else "")
    failed, first_failure, reported = 0, "", time.monotonic()
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    with open(partial := f"{target}.partial", "wb") as file:
        for done, output in enumerate(outputs, 1):
            line, cause = _line(number := numbers.popleft(), output)
            file.write(line + b"\n")
            if cause:
                failed, first_failure = failed + 1, first_failure or f"{source}:{number}: {cause}"
            if done == total or time.monotonic() - reported > _REPORT_SECONDS:
                print(f"{done:,} of {count(total, 'line')} done, {failed:,} failed", flush=True)
                reported = time.monotonic()
        file.flush()
        os.fsync(file.fileno())
    if stamp(os.fsencode(source)) != before:
        raise RhapsodyError(f"{source} has changed while it was read. Run this again")
    os.replace(partial, target)
    if failed and not return_exceptions:
        raise RhapsodyError(
            f"{failed:,} of {count(total, 'line')} failed, and {target} has their errors among the answers. "
            f"To go on with that, add `return_exceptions: true`\n{first_failure}"
        )
    return target


def _line(number: int, output: Any) -> tuple[bytes, str]:
    """Also the cause, if it has failed."""
    if isinstance(output, BaseException):
        cause = str(output) if isinstance(output, RhapsodyError) else failures.summary(output)
    else:
        try:
            return to_json({"line": number, "output": output}), ""
        except (TypeError, ValueError, RecursionError) as error:
            cause = f"the output cannot be written as JSON: {error}"
    return to_json({"line": number, "error": cause.encode(errors="replace").decode()}), cause
