"""Who may do what. It stands in front of every route, so that a new one is closed unless it is named here."""

import time
from collections.abc import Mapping
from hmac import compare_digest

from starlette.types import ASGIApp, Receive, Scope, Send

from rhapsody.api.live.run import LiveRun
from rhapsody.api.problems import Problem
from rhapsody.api.rest.errors import refusal
from rhapsody.api.rest.exchange import Context
from rhapsody.api.view.reader import Reader
from rhapsody.journal.access import Role

OPEN_PATHS = ("/", "/openapi.json")
"""They are the same in every run."""


class Guard:
    def __init__(self, app: ASGIApp, reader: Reader, live: LiveRun | None, tokens: Mapping[Role, str]) -> None:
        self._app, self._live = app, live
        self._contexts = [(token.encode(), Context(reader, live, role)) for role, token in tokens.items()]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (scope["path"] in OPEN_PATHS and scope["method"] == "GET"):
            try:
                scope["rhapsody"] = self._admit(scope)
            except Problem as problem:
                return await refusal(problem)(scope, receive, send)
        await self._app(scope, receive, send)

    def _admit(self, scope: Scope) -> Context:
        headers = dict(scope["headers"])
        scheme, _, given = (header := headers.get(b"authorization", b"")).partition(b" ")
        context = next((context for token, context in self._contexts if compare_digest(token, given.strip())), None)
        if context is None or scheme.lower() != b"bearer":
            cause = "this is not one of this job's tokens" if header else "it is missing"
            fix = "Send 'Authorization: Bearer TOKEN', with a token from api.json in the run directory"
            raise Problem(401, "Authorization", cause, fix)
        if (epoch := headers.get(b"rhapsody-epoch")) and epoch != context.reader.index.epoch.encode():
            cause = "the directory was started afresh, so its ids now mean other tasks"
            raise Problem(412, "Rhapsody-Epoch", cause, "Connect again")
        method, path = scope["method"], scope["path"]
        if method == "GET":
            return context
        if context.role == "read":
            raise Problem(403, "Authorization", "this token can only read", "Use the full token, or the agent's")
        is_about_tasks = (method, path) == ("POST", "/v1/tasks") or (
            method == "DELETE" and path.startswith("/v1/tasks/")
        )
        if context.role == "agent" and not is_about_tasks:
            cause = "the agent's token can only read, submit templates and cancel its own tasks"
            raise Problem(403, "Authorization", cause, "Use the full token")
        if self._live:
            self._live.last_busy = time.monotonic()
        return context
