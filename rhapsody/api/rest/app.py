"""The application."""

from collections.abc import Mapping
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from rhapsody.api import page
from rhapsody.api.live.run import LiveRun
from rhapsody.api.problems import Problem
from rhapsody.api.rest import run, services, store, tasks, watching
from rhapsody.api.rest.errors import as_reply
from rhapsody.api.rest.guard import Guard
from rhapsody.api.rest.schema import openapi
from rhapsody.api.rest.shortcuts import Shortcuts
from rhapsody.api.view.reader import Reader
from rhapsody.journal.access import Role
from rhapsody.workflow.data import BadField

_ROUTERS = (tasks.router, run.router, watching.router, services.router, store.router)


def make_app(reader: Reader, live: LiveRun | None, tokens: Mapping[Role, str]) -> ASGIApp:
    routes = [route for router in _ROUTERS for route in router.routes]
    app = FastAPI(
        routes=routes,
        title="Rhapsody",
        version=version("rhapsody-hpc"),
        # Its pages would fetch scripts from outside, and a site's variables could make it send telemetry.
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.router.redirect_slashes = False
    app.openapi = cache(partial(openapi, app))  # type: ignore[method-assign]
    app.add_api_route("/", _dashboard, include_in_schema=False)
    for kind in (Problem, BadField, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, as_reply)
    return Guard(Shortcuts(app), reader, live, tokens)


async def _dashboard() -> Response:
    return Response(page.render(None), media_type="text/html", headers={"X-Frame-Options": "DENY"})
