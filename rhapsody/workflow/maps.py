"""A `map` entry: a function task whose function is ours."""

import os
import shlex
from collections.abc import Mapping
from typing import Any

from rhapsody.errors import SpecError
from rhapsody.specs.base import Positive, Spec
from rhapsody.specs.service import Service
from rhapsody.workflow.bulk import map_file, read_lines
from rhapsody.workflow.document import Fields, text_of
from rhapsody.workflow.fields import build, plain
from rhapsody.workflow.mistakes import Mistake, suggest
from rhapsody.workflow.placeholders import Pattern, Scope, Values
from rhapsody.workflow.programs import Given

MAP_FIELDS = ("map", "from", "to", "return_exceptions", "window")
_OF_A_TASK = ("for_each", "after", "after_each", "name", "workdir", "cores", "memory", "stdout", "stderr")
_OF_ATTEMPTS = ("priority", "retries", "timeout", "estimate", "resume")
_EXAMPLE = "{map: llm, from: prompts.jsonl, to: answers.jsonl}"


class _Options(Spec):
    return_exceptions: bool = False
    window: Positive | None = None
    resume: bool = True


class Map:
    def __init__(self, node: Fields, scope: Scope, services: Mapping[str, Service]) -> None:
        for field in node:
            if field not in (*MAP_FIELDS, *_OF_A_TASK, *_OF_ATTEMPTS):
                raise Mistake(node.line_of(field), f"a map only calls its service, so it takes no {field}")
        if "from" not in node or "to" not in node:
            raise Mistake(node.line, f"a map needs both from and to, as in `{_EXAMPLE}`")
        name = text_of(node["map"], "map")
        callable_ones = [name for name, service in services.items() if not service.runtime]
        if name not in callable_ones:
            hint = suggest(name, callable_ones, "services that take calls")
            raise Mistake(name.line, f"{name!r:.80} is no model or command under services. {hint}")
        self._service = services[name]
        self.options = build(_Options, {key: plain(node[key]) for key in _Options.model_fields if key in node}, node)
        self._from, self._to = (Pattern.parse(text_of(node[key], key), scope).check(scope) for key in ("from", "to"))
        self.varies_with = self._to.names
        self.in_scripts: tuple[str, ...] = ()

    def fields(self, values: Values) -> dict[str, Any]:
        fields = {"function": map_file, "outputs": [self._paths(values)[1]]}
        return fields | {"resume": False} if self._service.resume is False else fields

    def arguments(self, values: Values) -> Given:
        options = self.options
        records = options.resume and self._service.resume is not False
        return [self._service.name, *self._paths(values), options.return_exceptions, options.window, records], {}

    def shown(self, values: Values) -> str:
        source, target = map(shlex.quote, self._paths(values))
        return f"map {self._service.name} from {source} to {target}"

    def check_files(self, values: Values, workdir: str, may_come_later: bool) -> None:
        source, target = (os.path.join(workdir, path) for path in self._paths(values))
        if os.path.realpath(source) == os.path.realpath(target):
            raise Mistake(self._to.line, f"the answers would overwrite the inputs in {source}. Name another file")
        if os.path.exists(target) and not os.path.isfile(target):
            raise Mistake(self._to.line, f"{target} is not a plain file. Name one, such as answers.jsonl")
        try:
            if not may_come_later and not sum(1 for _ in read_lines(source)):
                raise SpecError(f"{source} is empty. It needs a line of JSON for each input")
        except SpecError as error:
            raise Mistake(self._from.line, str(error)) from None

    def _paths(self, values: Values) -> tuple[str, str]:
        return os.path.expanduser(self._from.fill(values)), os.path.expanduser(self._to.fill(values))
