"""One form for every error."""

from collections import defaultdict
from collections.abc import Mapping

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rhapsody.api.problems import ErrorReply, Problem, invalid
from rhapsody.api.rest.exchange import reply
from rhapsody.client import failures
from rhapsody.workflow.data import BadField
from rhapsody.workflow.mistakes import closest


def refusal(problem: Problem, headers: Mapping[str, str] | None = None) -> Response:
    status = problem.explanation.code
    usual = {"WWW-Authenticate": "Bearer"} if status == 401 else {"Retry-After": "5"} if status in (429, 503) else {}
    if status in (401, 408, 413, 500):  # its body is not read, or uvicorn hangs up
        usual["Connection"] = "close"
    return reply(ErrorReply(problem.explanation), status, usual | dict(headers or {}))


async def as_reply(request: Request, error: Exception) -> Response:
    match error:
        case Problem():
            return refusal(error)
        case BadField():
            return refusal(invalid(error))
        case RequestValidationError():
            first = error.errors()[0]
            field = next(part for part in reversed(first["loc"]) if isinstance(part, str))
            return refusal(
                Problem(
                    422,
                    field,
                    f"it is {first.get('input')!r:.80}",
                    first["msg"].replace("Input", "It").partition(", unable")[0],
                )
            )
        case HTTPException(status_code=405):
            allowed = ", ".join(_methods_of(request))
            return refusal(
                Problem(405, "method", f"this path takes no {request.method}", f"Use {allowed}"), {"Allow": allowed}
            )
        case HTTPException():
            return refusal(Problem(error.status_code, "path", "there is no such route", _routes_near(request)))
    fix = "See rhapsody.log in the run directory, and try again"
    return refusal(Problem(500, "server", f"it has failed with {failures.summary(error)}", fix))


def _methods_of(request: Request) -> list[str]:
    routes = (route for route in request.app.routes if route.path_regex.match(request.scope["path"]))
    return sorted({method for route in routes for method in route.methods})


def _routes_near(request: Request) -> str:
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for route in request.app.routes:
        if route.include_in_schema:
            groups[_group_of(route.path)] += (f"{method} {route.path_format}" for method in route.methods)
    close = closest(_group_of(request.scope["path"]), groups)
    return f"Use {', '.join(groups[close])}" if close else "See /openapi.json"


def _group_of(path: str) -> str:
    return path.removeprefix("/v1").strip("/").partition("/")[0]
