"""The application: its routes, and one form for every error."""

from collections.abc import Mapping
from difflib import get_close_matches
from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from rhapsody.api import page
from rhapsody.api.live.run import LiveRun
from rhapsody.api.problems import Problem, invalid
from rhapsody.api.rest import run, services, store, tasks, watching
from rhapsody.api.rest.guard import Guard, refusal
from rhapsody.api.rest.schema import openapi
from rhapsody.api.view.reader import Reader
from rhapsody.client import failures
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
        app.add_exception_handler(kind, _on_error)
    return Guard(app, reader, live, tokens)


async def _dashboard() -> Response:
    return Response(page.render(None), media_type="text/html", headers={"X-Frame-Options": "DENY"})


async def _on_error(request: Request, error: Exception) -> Response:
    match error:
        case Problem():
            return refusal(error)
        case BadField():
            return refusal(invalid(error))
        case RequestValidationError():
            first = error.errors()[0]
            field = next(part for part in reversed(first["loc"]) if isinstance(part, str))
            return refusal(
                Problem(422, field, f"it is {first.get('input')!r:.80}", first["msg"].replace("Input", "It"))
            )
        case HTTPException(status_code=405):
            allowed = ", ".join(_methods_of(request))
            return refusal(
                Problem(405, "method", f"this path takes no {request.method}", f"Use {allowed}"), {"Allow": allowed}
            )
        case HTTPException():
            paths = [getattr(route, "path", "") for route in request.app.routes]
            close = get_close_matches(request.url.path[:200], paths, 1)
            fix = f"Did you mean {close[0]}?" if close else "See /openapi.json"
            return refusal(Problem(error.status_code, "path", "there is no such route", fix))
    fix = "See rhapsody.log in the run directory, and try again"
    return refusal(Problem(500, "server", f"it has failed with {failures.summary(error)}", fix))


def _methods_of(request: Request) -> list[str]:
    routes = (route for route in request.app.routes if route.path_regex.match(request.scope["path"]))
    return sorted({method for route in routes for method in route.methods})
