"""FastAPI ignores a parameter that it does not know, so a misspelled filter would give a reply that looks right."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from rhapsody.api.problems import Problem
from rhapsody.workflow.mistakes import suggest


class StrictRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler, known = super().get_route_handler(), [parameter.alias for parameter in self.dependant.query_params]

        async def checking(request: Request) -> Response:
            for name in request.query_params.keys() - set(known):
                fix = suggest(name, known, "parameters") if known else "Remove it. This route takes none in its URL"
                raise Problem(422, name or "query", "unknown parameter", fix)
            return await handler(request)

        return checking
