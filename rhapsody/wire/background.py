"""Work that an event loop does beside its callbacks."""

import asyncio
from collections.abc import Coroutine
from typing import Any

_background: set[asyncio.Task[None]] = set()


def spawn(work: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
    """A background task whose error reaches the loop's handler at once."""

    def on_done(task: asyncio.Task[None]) -> None:
        _background.discard(task)
        if not task.cancelled():
            task.result()

    task = asyncio.create_task(work)
    _background.add(task)
    task.add_done_callback(on_done)
    return task
