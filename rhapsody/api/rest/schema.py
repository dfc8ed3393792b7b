"""`/openapi.json`. Bodies are read and written by msgspec, for speed, so FastAPI is told their schemas here."""

import json
from importlib.resources import files
from typing import Any

import msgspec
from fastapi import FastAPI
from fastapi.openapi.utils import get_openapi

from rhapsody.api.live.entries import MOST_TASKS
from rhapsody.api.problems import ErrorReply

Schema = dict[str, Any]

_COMPONENTS = "#/components/schemas/"
_ID_OR_NAME = {"type": ["integer", "string"]}
_OF_A_POSTED_TASK = {
    "args": {"description": 'Arguments. {"result_of": ID} is a posted task\'s result, {"sandbox_of": ID} its folder.'},
    "after": {
        "description": "Posted tasks that must succeed first: ids, or names of earlier tasks in the list.",
        "anyOf": [_ID_OR_NAME, {"type": "array", "items": _ID_OR_NAME}],
    },
    "name": {"type": "string", "description": "Shown in status and errors."},
    "workdir": {"type": "string", "description": "Where the task runs. The default is the run's own folder."},
    "template": {"type": "string", "description": "One of /v1/templates. Only parameters and after go with it."},
    "parameters": {"type": "object", "description": "Values for a template, or for the {placeholders} of this task."},
    "pickle": {"type": "string", "description": "A function and its arguments, from rh.connect."},
}
_OF_FILES = ("map", "from", "to", "return_exceptions", "window", "after_each")


def _object(required: list[str], **properties: Schema) -> Schema:
    return {"type": "object", "required": required, "properties": properties, "additionalProperties": False}


_TASK = {"$ref": f"{_COMPONENTS}task"}
_BODIES: dict[str, Schema] = {
    "tasks": {"anyOf": [_TASK, {"type": "array", "items": _TASK, "minItems": 1, "maxItems": MOST_TASKS}]},
    "service": {"$ref": f"{_COMPONENTS}service"},
    "policies": {"$ref": f"{_COMPONENTS}policies"},
    "scale": _object(["replicas"], replicas={"type": "integer", "minimum": 1}),
    "broadcast": _object(["method"], method={"type": "string"}, args={"type": "array"}, kwargs={"type": "object"}),
    "shutdown": _object([], now={"type": "boolean"}),
    "any": {},
}
_KEY = {
    "name": "Idempotency-Key",
    "in": "header",
    "schema": {"type": "string", "maxLength": 255},
    "description": "The same request with the same key gives the same tasks, and the status 200, in later jobs too.",
}
_structs: dict[str, Schema] = {}


def described(
    gives: Any, status: int = 200, body: str = "", has_key: bool = False, or_bytes: bool = False, media: str = ""
) -> dict[str, Any]:
    """The keywords for a route's decorator."""
    content: Schema = {media: {}} if media else {} if gives is None else _as_json(gives)
    if or_bytes:
        content["application/octet-stream"] = {}
    responses: Schema = {str(status): {"description": "Done.", "content": content}}
    if status == 201:
        responses["200"] = {"description": "Done before.", "content": content}
    responses["default"] = {"description": "Refused.", "content": _as_json(ErrorReply)}
    extra: Schema = {"x-responses": responses}
    if body:
        extra["requestBody"] = {
            "required": body != "shutdown",
            "content": {"application/json": {"schema": _BODIES[body]}},
        }
    if has_key:
        extra["parameters"] = [_KEY]
    return {"status_code": status, "openapi_extra": extra, "generate_unique_id_function": lambda route: route.name}


def openapi(app: FastAPI) -> Schema:
    document = get_openapi(title=app.title, version=app.version, routes=app.routes, summary="Steers one live run.")
    for operation in (operation for path in document["paths"].values() for operation in path.values()):
        operation["responses"] = operation.pop("x-responses")
    document["security"] = [{"bearer": []}]
    document["components"] = {
        "schemas": _structs | _of_workflow_files(),
        "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}},
    }
    return document


def _as_json(kind: Any) -> Schema:
    (schema,), components = msgspec.json.schema_components([kind], ref_template=f"{_COMPONENTS}{{name}}")
    _structs.update(components)
    return {"application/json": {"schema": schema}}


def _of_workflow_files() -> dict[str, Schema]:
    text = files("rhapsody.workflow").joinpath("schema.json").read_text()
    whole = json.loads(text.replace("#/$defs/", _COMPONENTS))
    parts: dict[str, Schema] = whole["$defs"]
    task, service = parts["task"], parts["service"]
    task["properties"] = {name: one for name, one in task["properties"].items() if name not in _OF_FILES}
    task["properties"] |= _OF_A_POSTED_TASK
    task["oneOf"] = [{"required": [kind]} for kind in ("command", "shell", "function", "template", "pickle")]
    service["properties"]["name"], service["required"] = {"type": "string"}, ["name"]
    del parts["template"], parts["parameter"]
    return parts | {"policies": whole["properties"]["policies"] | {"type": "object", "minProperties": 1}}
