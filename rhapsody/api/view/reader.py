"""Keeps an index up with its journal, and lets requests wait for what is written there."""

import asyncio
import os
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any
from weakref import finalize

from rhapsody.api.view.index import Index
from rhapsody.api.view.table import ABSENT, DONE
from rhapsody.journal import owner
from rhapsody.journal.history import check_is_run
from rhapsody.journal.log import journal_path, read_at, scan, scan_file

_RECORDS_AT_A_TIME = 2000
_UNBINNED = 150_000
_LOOK_SECONDS = 0.1
_WAITING_SHARE = 0.05
"""Of the loop's time, what one wait may spend on looking."""


class Reader:
    def __init__(self, run_dir: Path, is_beside_the_writer: bool = False) -> None:
        """Elsewhere it opens the journal for each look: NFS would hide its growth, and a next run may cut its tail."""
        check_is_run(run_dir)
        self._is_beside_the_writer = is_beside_the_writer
        self.run_dir, self.index = run_dir, Index()
        self.is_live = True
        self.is_closing = False
        """Waits then end at once."""
        self._path = journal_path(run_dir)
        self._file = self._path.open("rb")
        self._fd = self._file.fileno()
        finalize(self, self._file.close)
        self._offset, self._looked = 0, 0.0
        self._concluded = -1
        self._waits: defaultdict[int, set[asyncio.Future[None]]] = defaultdict(set)
        """By task. Those under 0 are for any news."""
        self.read_batch: Callable[[int], Any] = lru_cache(16)(self.read)
        """For records that many tasks share."""

    def read(self, offset: int) -> Any:
        """Any thread may."""
        return read_at(self._fd, offset)

    def is_replaced(self) -> bool:
        check_is_run(self.run_dir)
        return not os.path.samestat(os.fstat(self._fd), self._path.stat())

    def read_some(self) -> bool:
        """Tells whether there may be more."""
        apply, taken, self._looked = self.index.apply, 0, time.monotonic()
        at, is_beside = self._offset, self._is_beside_the_writer
        self.index.on_ended = self._wake if self._waits else None
        with closing(scan_file(self._file, self._path, at) if is_beside else scan(self.run_dir, at)) as records:
            for record, offset, self._offset in islice(records, _RECORDS_AT_A_TIME):
                apply(record, offset)
                taken += 1
        if taken:
            self.index.run.bin(_UNBINNED)
            self._wake(0)
        return taken == _RECORDS_AT_A_TIME

    def read_all(self) -> None:
        """For a process outside the run, which must find out whether that is live."""
        # Asked first, so that a run that ends while we read is not taken for a killed one.
        self.is_live = owner.live_owner(self.run_dir) is not None
        while self.read_some():
            pass
        if not self.is_live and self._concluded != self._offset:
            self._concluded = self._offset
            self.index.conclude()

    async def catch_up(self) -> None:
        """With all that was written before the call, however fast the journal grows meanwhile."""
        if self.read_some():
            end = os.fstat(self._fd).st_size
            while self._offset < end:
                await asyncio.sleep(0)
                if not self.read_some():
                    break

    async def until_ended(self, task: int, seconds: float) -> None:
        await self.until(lambda: not ABSENT < self.index.state_of(task) < DONE, seconds, task)

    async def until(self, is_so: Callable[[], object], seconds: float, task: int = 0) -> None:
        loop, deadline = asyncio.get_running_loop(), time.monotonic() + seconds
        while True:
            began = time.monotonic()
            if is_so() or began >= deadline or self.is_closing:
                return
            if (cost := time.monotonic() - began) > 0.0002:
                await asyncio.sleep(min(cost / _WAITING_SHARE, deadline - began))
                await self.catch_up()
                continue
            self._waits[task].add(woken := loop.create_future())
            timer = loop.call_later(min(_LOOK_SECONDS, deadline - began), _settle, woken)
            try:
                await woken
            finally:
                timer.cancel()
                self._waits[task].discard(woken)
                if not self._waits[task]:
                    del self._waits[task]
            if time.monotonic() - self._looked > _LOOK_SECONDS / 2:
                await self.catch_up()

    def _wake(self, task: int) -> None:
        for woken in self._waits.get(task, ()):
            _settle(woken)


def _settle(woken: "asyncio.Future[None]") -> None:
    with suppress(asyncio.InvalidStateError):
        woken.set_result(None)
