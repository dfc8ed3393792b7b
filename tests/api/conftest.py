from pathlib import Path

import pytest

from served import Api, serving

WORK = """
import dataclasses, os, pathlib
import numpy as np
import rhapsody as rh

def echo(value=None): return value
def add(a, b=1): return a + b
def total(numbers): return sum(numbers)
def fail():
    print("about to")
    raise ValueError("no good")
def text(size): return "x" * size
def take(key): return rh.context().store.get(key)
def give(key): rh.context().store.put(key, np.arange(3.0))
def doubled(x): return rh.context().service("double").call(x)

@rh.task(ranks=2)
def rank(): return rh.context().rank

@dataclasses.dataclass
class Point:
    x: float

def odd():
    return {"array": np.eye(2), "nan": np.nan, "point": Point(np.float32(0.5)), 3: (b"a", pathlib.Path("/a"))}

def opaque(): return object()

class Times:
    def __init__(self, factor=2): self.factor = factor
    def __call__(self, xs): return [x * self.factor for x in xs]
    def set(self, factor):
        self.factor = factor
        return "set"
"""
FILE = """
serve:
  core_hours: 0.05
  templates:
    say:
      shell: printf '%s|' {word} {times} {mood}
      timeout: 10
      parameters:
        word: {type: string, pattern: "(?s)[^/]*"}
        times: {type: integer, minimum: 1, maximum: 3, default: 1}
        mood: {enum: [calm, wild], default: calm}
    typed: {function: "work:echo", timeout: 10, parameters: {value: string}}
    nap: {command: "sleep {seconds}", timeout: 60, parameters: {seconds: number}}
"""


def write_files(folder):
    Path(folder, "work.py").write_text(WORK)
    Path(folder, "serve.yaml").write_text(FILE)


@pytest.fixture
def files():
    write_files(".")


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """A run on two cores, shared by a module's tests. Each must leave it idle."""
    write_files(folder := tmp_path_factory.mktemp("served"))
    with serving(folder / "run", folder / "serve.yaml") as api:
        api.folder = folder
        yield api
        api.get("tasks", state="failed", limit=10_000)  # else it exits with 1


@pytest.fixture
def agent(api):
    return Api(api.run_dir, "agent_token")


@pytest.fixture
def reader(api):
    return Api(api.run_dir, "read_token")
