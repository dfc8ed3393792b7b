"""Posted tasks that were cancelled between jobs. Only a run writes the journal, so the next one records it."""

import os
from contextlib import suppress
from pathlib import Path

import msgspec

from rhapsody.journal import access, mailbox

PROMISE = "is withdrawn: the next run that serves this directory cancels it"


def withdraw(run_dir: Path, run: float, tasks: list[int]) -> bool:
    """`run` is the time in the latest `RunStarted`. False if a run may have taken the tasks up meanwhile."""
    (folder := mailbox.folder_of(run_dir)).mkdir(0o700, exist_ok=True)
    letter = mailbox.Request(mailbox.VERSION, run, "cancel", tasks)
    mailbox.post(folder / f"{os.urandom(8).hex()}{mailbox.WITHDRAWAL}", letter)
    return access.of_live_run(run_dir) is None


def read(run_dir: Path, since: float) -> dict[Path, list[int]]:
    """The tasks of each letter. One from before `since` was about other tasks, and has none."""
    found = {}
    with suppress(FileNotFoundError):
        for path in mailbox.listed(mailbox.folder_of(run_dir), mailbox.WITHDRAWAL):
            with suppress(OSError, msgspec.DecodeError):
                letter = msgspec.json.decode(path.read_bytes(), type=mailbox.Request)
                found[path] = letter.tasks if letter.run >= since else []
    return found
