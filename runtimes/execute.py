"""One attempt, inside a worker or a rank."""

import io
import os
import sys
from collections.abc import Callable
from time import time
from types import CoroutineType
from typing import Any

from rhapsody.client import failures, pickling
from rhapsody.client.snapshot import Restorer
from rhapsody.context import Context
from rhapsody.journal import segments
from rhapsody.messages.allocation import Grant, Place
from rhapsody.messages.tasks import Attempt, Outcome, Run
from rhapsody.messages.values import Failure, Value
from rhapsody.node import enforce, linux
from rhapsody.runtimes import workdir


class Executor:
    def __init__(self, place: Place) -> None:
        self._place = place
        self._restorer = Restorer(place.run_dir)
        self._cpus: set[int] = set()
        self._streams = (sys.stdout, sys.stderr)
        for stream in self._streams:
            if isinstance(stream, io.TextIOWrapper):
                # Whole lines, so that logs are live and ranks do not cut into each other's.
                stream.reconfigure(line_buffering=True, write_through=False, errors="backslashreplace")

    def move_to(self, grant: Grant) -> None:
        cpus = {cpu for slot in grant if slot.node == self._place.node for cpu in slot.cpus}
        if cpus != self._cpus:
            enforce.pin(cpus)
            self._cpus = cpus

    def execute(self, run: Run, attempt: Attempt, comm: Any = None) -> Outcome:
        """`comm` joins the ranks of an MPI function, of which the first looks after the files."""
        template, start = run.template, time()
        rank, size = (comm.rank, comm.size) if comm else (0, 1)
        Context.current = Context(self._place, attempt.number, rank, size, comm)
        result: Value | Failure
        try:
            if attempt.sandbox or template.inputs or template.outputs or template.stdout or template.stderr:
                result = self._with_files(run, attempt, comm)
            else:
                os.chdir(template.workdir)
                result = self._perform(run, attempt)
        except OSError as error:
            result = Failure("launch", f"could not start on {self._place.node}: {failures.summary(error)}")
        if isinstance(result, Failure):
            return Outcome(attempt.task, attempt.number, self._place.node, start, time(), None, result)
        return Outcome(attempt.task, attempt.number, self._place.node, start, time(), result)

    def _with_files(self, run: Run, attempt: Attempt, comm: Any) -> Value | Failure:
        first = Context.current is not None and Context.current.rank == 0
        together: Callable[[], object] = comm.Barrier if comm else lambda: None
        if first:
            workdir.prepare(run.template, attempt)
        together()
        os.chdir(folder := attempt.sandbox or run.template.workdir)
        with workdir.redirected(run.template):
            result = self._perform(run, attempt)
        if isinstance(result, Failure):
            return result
        together()
        return (first and workdir.missing_outputs(run.template, folder)) or result

    def _perform(self, run: Run, attempt: Attempt) -> Value | Failure:
        place, code = self._place, run.template.function
        try:
            if code:
                self._restorer.extend_path(code)
            # The results first: they can hold older copies of the classes that the snapshots restore.
            results = [pickling.load_value(result, place.run_dir) for result in attempt.results]
            function = self._restorer.restore(code) if code else None
            args, kwargs = pickling.loads(segments.read(place.run_dir, attempt.arguments), results)
        except (Exception, SystemExit) as error:
            return failures.mishap("serialization", f"could not be loaded on {place.node}", error)
        if function is None:
            from rhapsody.runtimes.commands import run_command

            return run_command(run, args, place)
        try:
            value = function(*args, **kwargs)
            if type(value) is CoroutineType:
                import asyncio

                value = asyncio.run(value)
        except BaseException as error:
            traceback = error.__traceback__
            return failures.raised(error.with_traceback(traceback and traceback.tb_next), place)
        finally:
            self._flush()
        try:
            return segments.to_blob(place.run_dir, place.node, pickling.dumps(value))
        except OSError as error:
            return failures.mishap("serialization", "returned a value that could not be stored", error)
        except Exception as error:
            return failures.mishap("serialization", "returned a value that cannot be pickled", error)

    def _flush(self) -> None:
        sys.stdout, sys.stderr = self._streams
        for stream in self._streams:
            if not stream.closed:
                stream.flush()
        linux.flush_c_streams()
