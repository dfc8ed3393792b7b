"""What a run tells the batch script of a chain, in templates/chain.sh."""

import os
from contextlib import suppress


def tell_of_progress() -> None:
    """The batch script cannot read this in a journal: the user's script may choose its run directories itself."""
    if path := os.environ.get("RHAPSODY_PROGRESS_FILE"):
        # A session inside a task may be on a node that lacks the file.
        with suppress(FileNotFoundError), open(path, "r+") as file:
            file.write("advanced\n")
