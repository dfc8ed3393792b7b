"""A task that used a service replays while the service is the same, and so do the script's own calls."""

from types import SimpleNamespace

import pytest

SCRIPT = """
EDITED = sys.argv[1] == "edited"

class Model:
    def __init__(self, name, *settings):
        self.name, self.factor = name, 2
    def __call__(self, inputs):
        if self.name == "recorded":
            for x in inputs:
                note(f"call {x} x{self.factor}")
        return [x * self.factor for x in inputs]
    def set_factor(self, factor):
        self.factor = factor

def ask(case, handle):
    note(case)
    return handle.call(1)

def ask_by_name(case, name):
    note(case)
    return rh.context().service(name).call(1)

def tell(handle):
    note("broadcasts")
    handle.broadcast("set_factor", 2)

def start(name, *settings, **fields):
    return s.start(rh.Service(name, model=Model, args=(name, *settings), **{"cores": 0} | fields))

with rh.Session("run", cores=2) as s:
    weights = start("weights", "weights.txt")
    other = start("other", EDITED)
    recorded = start("recorded", resume=True, cores=int(EDITED), max_batch=8 + EDITED)
    futures = {
        "file": s.submit(ask, "file", weights),
        "overruled": s.submit(rh.Task(function=ask_by_name, resume=True), "overruled", "weights"),
        "by name": s.submit(ask_by_name, "by name", "other"),
        "resources": s.submit(lambda handle: note("resources") or handle.call(0), recorded),
    }
    report(futures)
    answers = list(recorded.map(range(1, 4 + EDITED)))
    recorded.broadcast("set_factor", 3 + EDITED)
    answers.append(recorded.call(1))
    futures["after broadcast"] = s.submit(lambda handle: note("after broadcast") or handle.call(0), recorded)
    futures["broadcasts"] = s.submit(tell, other)
    report(futures)
    print(json.dumps(answers))
"""


@pytest.fixture(scope="module")
def runs(shared_project):
    def run(how):
        ran = shared_project.run(how)
        calls = sorted(line for line in ran if line.startswith("call") and not line.startswith("call 0"))
        tasks = {line for line in ran if not line.startswith("call")}
        return SimpleNamespace(tasks=tasks, calls=calls, answers=shared_project.answer, why=shared_project.printed)

    shared_project.script(SCRIPT)
    shared_project.write("weights.txt", "1")
    first, again = run("same"), run("same")
    shared_project.write("weights.txt", "22")
    return first, again, run("edited")


def test_tasks_replay_until_their_service_changes(runs):
    first, again, edited = runs
    assert first.tasks == {"file", "overruled", "by name", "resources", "after broadcast", "broadcasts"}
    assert again.tasks == {"broadcasts"}
    assert edited.tasks == {"file", "by name", "after broadcast", "broadcasts"}


def test_why_names_the_service(runs):
    assert "since it broadcast to the service 'other'" in runs[1].why
    assert "since the service 'other' has other code, arguments or files" in runs[2].why
    assert "since the service 'recorded' has had other broadcasts" in runs[2].why


def test_the_scripts_own_calls_are_answered_once(runs):
    first, again, edited = runs
    assert first.answers == again.answers == [2, 4, 6, 3]
    assert (len(first.calls), again.calls) == (4, [])
    assert (edited.answers, edited.calls) == ([2, 4, 6, 8, 4], ["call 1 x4", "call 4 x2"])
