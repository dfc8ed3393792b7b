"""Schemathesis sends what it can think of, to every route."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

import rhapsody as rh
from rhapsody.api.live.recipes import OWN_FIELDS

CONFIG = """
[parameters]
"query.wait" = 0
"""


def test_the_schema_has_the_fields_of_a_task(api):
    schemas = api.http.get("/openapi.json").json()["components"]["schemas"]
    assert set(schemas["task"]["properties"]) == {*rh.Task.model_fields, *OWN_FIELDS}
    Draft202012Validator.check_schema({"$defs": schemas})


@pytest.mark.parametrize("examples", [15, pytest.param(400, marks=[pytest.mark.soak, pytest.mark.timeout(1800)])])
def test_no_request_gets_a_5xx_or_a_reply_that_the_schema_lacks(api, examples):
    api.run({"command": "echo", "sandbox": True})
    # What it makes up as a command or a script would run, so every task waits for cores that never come.
    blocker = api.post({"command": "sleep 1d", "cores": 2})
    api.running(blocker)
    Path("schemathesis.toml").write_text(
        f"headers = {{ Authorization = {json.dumps(api.http.headers['authorization'])} }}{CONFIG}"
    )
    command = [Path(sys.executable).parent / "schemathesis", "run", f"{api.access['url']}/openapi.json", "--seed", "1"]
    command += ["--max-examples", str(examples), "--phases", "coverage,fuzzing", "--suppress-health-check", "all"]
    command += ["--checks", "not_a_server_error,response_schema_conformance,content_type_conformance"]
    command += ["--exclude-path-regex", "shutdown|stream", "--exclude-operation-id", "cancel"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr
    for name in api.get("services"):
        api.ask("DELETE", f"services/{name}")
    assert api.get(f"tasks/{blocker['id']}")["state"] == "running"
