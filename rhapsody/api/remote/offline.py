"""The same routes in this process, with only the journal behind them."""

import asyncio
import threading
from pathlib import Path

import httpx

from rhapsody.api.rest.app import make_app
from rhapsody.api.view.reader import Reader
from rhapsody.journal.access import Role


class JournalTransport(httpx.BaseTransport):
    """The role's name is its token."""

    def __init__(self, run_dir: Path, role: Role) -> None:
        self._run_dir, self._role = run_dir, role
        self._reader: Reader | None = None
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="rhapsody journal", daemon=True)
        self._thread.start()

    def handle_request(self, request: httpx.Request) -> httpx.Response:
        return asyncio.run_coroutine_threadsafe(self._answer(request), self._loop).result()

    def close(self) -> None:
        if self._reader:
            self._reader.is_closing = True

    async def _answer(self, request: httpx.Request) -> httpx.Response:
        if self._reader is None or self._reader.is_replaced():
            self._reader = Reader(self._run_dir)
            self._app = httpx.ASGITransport(make_app(self._reader, None, {self._role: self._role}))
        self._reader.read_all()
        reply = await self._app.handle_async_request(request)
        return httpx.Response(reply.status_code, headers=reply.headers, content=await reply.aread())
