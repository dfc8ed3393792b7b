"""Services, policies and callables, from their entries in a file or in a request."""

from pathlib import Path
from typing import Any

from rhapsody import plugins
from rhapsody.client.by_name import ByName
from rhapsody.session.policies import packed
from rhapsody.specs.service import Service
from rhapsody.workflow import functions
from rhapsody.workflow.data import Callee
from rhapsody.workflow.document import Fields, Items, Node, Text, is_blank, mapping, text_of
from rhapsody.workflow.fields import build, plain
from rhapsody.workflow.mistakes import Mistake, suggest
from rhapsody.workflow.placeholders import Scope
from rhapsody.workflow.programs import words_of

_OF_A_SERVER = ("host", "port", "rank", "size", "head", "head_port")


def policies_of(node: Node) -> dict[str, object]:
    if not isinstance(node, Fields):
        names = node if isinstance(node, Items) else [node]
        node = Fields((text_of(name, "a policy in a list"), Fields()) for name in names)
    policies: dict[str, object] = {}
    for key, settings in node.items():
        name = Text.at(node.line_of(key), key)
        if name not in (installed := plugins.installed("policies")):
            raise Mistake(name.line, f"unknown policy {name!r:.80}. {suggest(name, sorted(installed), 'policies')}")
        make = plugins.load("policies", str(name))
        given = {} if is_blank(settings) else functions.constant(mapping(settings, f"{name}: {{setting: value}}"))
        if signature := functions.signature_of(make):
            functions.check_call(signature, name, (), given)
        try:
            policies[str(name)] = make(**given)
            packed(policies.values())
        except (TypeError, ValueError) as error:
            raise Mistake(name.line, str(error).removeprefix("policies: ")) from None
    return policies


def service_of(name: str, node: Fields, folder: Path) -> Service:
    if node.get("name", name) != name:
        raise Mistake(node.line_of("name"), "a service's key is its name. Remove this line")
    fields = {
        str(key): functions.constant(value) if key in ("args", "kwargs") else plain(value)
        for key, value in node.items()
    }
    if "command" in node:
        fields["command"] = [word.text for word in words_of(node["command"], "command", Scope(), _OF_A_SERVER)]
    service = build(Service, fields | {"name": name}, node)
    if "model" in node:
        model = callable_of(node, "model", folder)
        if signature := functions.signature_of(model):
            functions.check_call(signature, text_of(node["model"], "model"), service.args, service.kwargs)
        if isinstance(model, type):
            build(Service, fields | {"name": name, "model": model}, node)
    return service


def callable_of(node: Fields, key: str, folder: Path) -> Any:
    reference, env = text_of(node[key], key), node.get("env", ())
    if isinstance(reference, Callee):
        return reference.function
    has_own_environment = "setup" in node or "container" in node or "PYTHONPATH" in env
    found = functions.find(reference, folder, has_own_environment)
    return ByName(str(reference)) if found is None else found
