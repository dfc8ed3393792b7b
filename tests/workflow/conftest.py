import sys
import textwrap
from pathlib import Path

import pytest

from rhapsody.errors import SpecError
from rhapsody.workflow import load


@pytest.fixture(autouse=True)
def _forget_imports(monkeypatch, tmp_path):
    """Loading a file imports from its folder, and several tests have a module of one name."""
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def loaded():
    def loaded(text):
        Path("flow.yaml").write_text(textwrap.dedent(text).lstrip("\n"))
        return load("flow.yaml")

    return loaded


@pytest.fixture
def calls(loaded):
    """Of a file's last entry."""

    def calls(text):
        workflow = loaded(text)
        return list([*workflow.steps.values()][-1].calls(workflow.stand_ins))

    return calls


@pytest.fixture
def argvs(calls):
    return lambda text: [[*call.spec.command, *call.args] for call in calls(text)]


@pytest.fixture
def refusal(loaded):
    def refusal(text):
        with pytest.raises(SpecError) as caught:
            loaded(text)
        return str(caught.value)

    return refusal
