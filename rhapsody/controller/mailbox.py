"""Answers `rhapsody why` and `rhapsody cancel`. Its threads are clients of the loop, which never waits for a file."""

import os
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from rhapsody.journal import mailbox, versions
from rhapsody.journal.mailbox import VERSION, Answer, Request
from rhapsody.messages import control
from rhapsody.messages.allocation import Place
from rhapsody.wire import sockets
from rhapsody.wire.connection import Connection
from rhapsody.wire.frames import frame

_QUESTIONS_PER_ROUND = 500


def open_mailbox(place: Place, run: float) -> None:
    """`run` is the time in its `RunStarted`. What an earlier run left is thrown away."""
    folder = mailbox.folder_of(place.run_dir)
    with suppress(OSError):
        for path in mailbox.listed(
            folder, (mailbox.REQUEST, mailbox.ANSWER, mailbox.CALL, mailbox.REPLY, mailbox.DRAFT)
        ):
            path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()  # it may be from another user's run
    with suppress(OSError):  # no reason to lose the run: the commands will say what is wrong
        folder.mkdir(mode=0o700, exist_ok=True)
        folder.chmod(0o700)
    threading.Thread(target=_poll, args=(place, run, folder), name="mailbox", daemon=True).start()


def _poll(place: Place, run: float, folder: Path) -> None:
    while True:
        time.sleep(mailbox.POLL_SECONDS)
        paths: list[Path] = []
        with suppress(OSError):
            paths = mailbox.listed(folder, mailbox.REQUEST)
        for path in paths:
            with suppress(OSError):
                # Whoever may write to the run directory could have put a folder of their own in place of ours.
                if _is_ours(path, place) and (content := mailbox.take(path)) is not None:
                    # A thread each, since a task can take long to die.
                    threading.Thread(target=_serve, args=(place, run, path, content), daemon=True).start()


def _is_ours(path: Path, place: Place) -> bool:
    """The journal's owner counts too, since a file server may map user ids."""
    return path.is_file() and path.lstat().st_uid in (os.geteuid(), Path(place.run_dir, "journal").stat().st_uid)


def _serve(place: Place, run: float, path: Path, content: bytes) -> None:
    with suppress(OSError):  # the run is ending or the disk is full, and the sender's wait is bounded
        mailbox.post(path.with_suffix(mailbox.ANSWER), _answer(place, run, content))


def _answer(place: Place, run: float, content: bytes) -> Answer:
    try:
        request = versions.decode(content, Request, VERSION, "the request")
    except versions.OtherVersion as error:
        return Answer(VERSION, refusal=str(error))
    except msgspec.DecodeError as error:
        return Answer(VERSION, refusal=f"it cannot read the request: {error}")
    if request.run != run:
        return Answer(VERSION, refusal="the request was meant for an earlier run in this directory")
    with sockets.dial(place, place.head, sockets.CONTROLLER) as sock:
        return _carry_out(request, Connection(sock))


def _carry_out(request: Request, core: Connection) -> Answer:
    """A task's id serves as the ticket."""
    if request.action == "why":
        reasons = _ask(core, (control.Why(task, task) for task in set(request.tasks)))
        return Answer(VERSION, {task: reason for task, reason in reasons.items() if reason})
    # Dependents first, so that they are cancelled and do not fail.
    tasks = sorted(set(request.tasks), reverse=True)
    if request.action == "cancel-queued":
        _ask(core, (control.Cancel(task, task) for task in tasks))
    running = _ask(core, (control.IsRunning(task, task) for task in tasks))
    if request.action == "cancel-queued":
        return Answer(VERSION, {task: "has started, and goes on" for task in tasks if running[task]})
    # Running tasks last, or their cores would start the others.
    _ask(core, (control.Cancel(task, task, even_running=True) for task in sorted(tasks, key=running.__getitem__)))
    return Answer(VERSION)


def _ask(core: Connection, questions: Iterable[control.Question]) -> dict[int, Any]:
    """The answers by ticket. Asked in portions, between which the loop does its other work."""
    answers: dict[int, Any] = {}
    rest = iter(questions)
    while portion := list(islice(rest, _QUESTIONS_PER_ROUND)):
        core.socket.sendall(b"".join(map(frame, portion)))
        expected = len(answers) + len(portion)
        while len(answers) < expected:
            if (replies := core.receive()) is None:
                raise ConnectionError
            answers.update((reply.ticket, reply.answer) for reply in replies if isinstance(reply, control.Reply))
    return answers
