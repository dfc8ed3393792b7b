"""The JSON Schema says what the specs and the loader say, and the manual's files are right."""

import json
import re
from importlib.resources import files
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

import rhapsody as rh
from rhapsody.workflow.loading import SECTIONS
from rhapsody.workflow.preview import preview
from rhapsody.workflow.steps import OWN_FIELDS
from rhapsody.workflow.sweeps import RANGE_FIELDS
from support import ROOT

SCHEMA = json.loads((files("rhapsody.workflow") / "schema.json").read_text())
PAGE = (ROOT / "docs/workflows.md").read_text()
FILES = [
    *re.findall(r"(?s)```yaml\n(.*?)```", PAGE),
    *(path.read_text() for path in sorted(ROOT.glob("examples/*/*.yaml"))),
]
NOT_FOR_A_SERVICE = {"name", "mpi"}


def is_valid(text):
    return Draft202012Validator(SCHEMA).is_valid(yaml.safe_load(text))


def test_the_schema_has_the_fields_of_the_specs():
    Draft202012Validator.check_schema(SCHEMA)
    fields = {name: set(part.get("properties", ())) for name, part in SCHEMA["$defs"].items()}
    assert set(SCHEMA["properties"]) == set(SECTIONS)
    assert fields["task"] == {*rh.Task.model_fields, *OWN_FIELDS}
    assert fields["service"] == set(rh.Service.model_fields) - NOT_FOR_A_SERVICE
    assert fields["restart"] == set(rh.Restart.model_fields)
    assert fields["range"] == set(RANGE_FIELDS)


@pytest.mark.parametrize("field", sorted(set(rh.Task.model_fields) - {"function", "command", "shell", "after"}))
def test_the_schema_and_the_loader_agree_on_values(loaded, field):
    """The schema may be the more lenient only where the spec looks into a text, or a placeholder hides the value."""
    for value in ["2", "'2'", "-1", "0.5", "true", "word", "4 GiB", "1h30m", "[a, b]", "{a: b}", "{n}", "'{n}'"]:
        more = "" if field in ("sandbox", "ranks") else "sandbox: true, ranks: 2, "
        text = f"tasks: {{a: {{command: ls, for_each: {{n: [1]}}, {more}{field}: {value} }}}}"
        try:
            loaded(text)
        except rh.SpecError:
            is_looked_into = field in ("mpi", "runtime", "memory", "timeout", "estimate") and value[0] not in "[{"
            assert not is_valid(text) or is_looked_into or "{n}" in value, text
        else:
            assert is_valid(text), text


@pytest.mark.parametrize("text", ["{}", "tasks: {a: {}}", "tasks: {a: {command: x, rank: 2}}", "tasks: {a: x}"])
def test_the_schema_refuses_mistakes(text):
    assert not is_valid(text)


@pytest.mark.parametrize("text", FILES, ids=range(len(FILES)))
def test_the_manuals_files_are_valid(loaded, text):
    Path("models.py").write_text("class Surrogate:\n    def __call__(self, xs): ...")
    Path("analysis.py").write_text("def summarise(quench): ...")
    Path("prompts.jsonl").write_text("{}")
    workflow = loaded(text)
    assert is_valid(text) and (workflow.task_count > 1 or workflow.serving.templates)


def test_the_manuals_dry_run_is_what_it_prints(loaded):
    assert list(preview(loaded(FILES[0]))) == re.search(r"(?s)```text\n(.*?)```", PAGE)[1].splitlines()
