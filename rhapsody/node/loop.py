"""What the run's event loops have in common."""

import asyncio
import resource
from collections.abc import Coroutine
from typing import Any

from rhapsody.node.keeper import END

_background: set[asyncio.Task[None]] = set()


def until_ended() -> "asyncio.Future[str]":
    """Done at `END` or `end`. An error in any callback fails it, since going on could mean a silent hang."""
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[str] = loop.create_future()

    def on_error(loop: asyncio.AbstractEventLoop, details: dict[str, Any]) -> None:
        if not ended.done():
            ended.set_exception(details.get("exception") or RuntimeError(details["message"]))

    loop.set_exception_handler(on_error)
    loop.add_signal_handler(END, end, ended, "it was told to end")
    # A worker takes several descriptors, and a node can have hundreds of workers.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65536)), hard))
    return ended


def end(ended: "asyncio.Future[str]", cause: str) -> None:
    if not ended.done():
        ended.set_result(cause)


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
