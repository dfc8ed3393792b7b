"""`rhapsody why` and `rhapsody cancel`, and the mailbox under them."""

import json
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import wait
from pathlib import Path

import pytest

import rhapsody as rh
from rhapsody.journal.history import read_history
from rhapsody.messages.tasks import FIRST_CHILD
from support import cli, controller_of, hold, is_gone, started, until


@pytest.fixture
def run():
    """A one-core session in `run`, whose task 1 holds the core."""
    with rh.Session("run", cores=1) as session:
        session.holder = session.submit(hold, "gate")
        session.worker = started("gate")
        try:
            yield session
        finally:
            Path("gate").touch()


def arrived(future):
    future.running()
    return future


def test_why_answers_from_the_run_and_afterwards_from_the_journal(run):
    failing = run.submit(divmod, 1, 0)
    many = [run.submit(abs, failing) for _ in range(12)]
    arrived(many[-1])
    ready = cli("why", "run", failing.id).stdout
    assert ready.startswith("task 2 'divmod' waits for 1 core") and "'hold'" in ready
    *waiting, rest = cli("why", "run", "abs").stdout.splitlines()
    assert len(waiting) == 10 and all("task 2 'divmod'" in line for line in waiting)
    assert rest == "and 2 more, of 12 tasks: 12 waiting"
    Path("gate").touch()
    assert failing.exception()
    run.shutdown()
    assert cli("why", "run", 1).stdout == f"task 1 'hold' is done: it ran on {run.allocation.nodes[0].name}\n"
    assert cli("why", "run", 3).stdout.startswith("task 3 'abs' did not run: it depends on task 2 'divmod', which")
    assert cli("cancel", "run", 1).stdout.startswith("nothing to cancel: task 1 'hold' is done")
    assert not os.listdir("run/mailbox")


def test_cancel_takes_ids_and_names_and_kills_what_runs(run):
    chain = [run.submit(abs, run.holder)]
    for _ in range(1200):
        chain.append(run.submit(abs, chain[-1]))
    dependent, unrelated = run.submit(str, chain[-1]), arrived(run.submit(int, "7"))
    assert "Did you mean 'abs'?" in cli("cancel", "run", 1, "abss", code=2).stderr
    assert "--all" in cli("cancel", "run", code=2).stderr
    assert not run.holder.done()
    assert cli("cancel", "run", 1, "abs").stdout == "1,202 tasks: 1,202 cancelled\n"
    assert is_gone(run.worker) and unrelated.result() == 7
    assert all(future.cancelled() for future in (run.holder, *chain))
    assert isinstance(dependent.exception(), rh.DependencyFailed)


def test_cancelling_all_that_is_queued_spares_what_runs(run):
    queued = arrived(run.submit(Path("ran").touch))
    said = cli("cancel", "run", "--all", "--queued").stdout
    assert said == "task 1 'hold' has started, and goes on\ntask 2 'touch' was cancelled\n"
    Path("gate").touch()
    assert run.holder.result() == "released" and queued.cancelled()


def test_cancelling_all_starts_nothing_more_and_is_answered_though_the_run_ends():
    Path("script.py").write_text(
        "import rhapsody as rh\n"
        "with rh.Session('run', cores=1) as s:\n"
        "    s.submit(rh.Task(shell='touch up; sleep 600', retries=3))\n"
        "    s.submit(rh.Task(command='touch ran')).running()\n"
        "    open('submitted', 'w').close()\n"
    )
    with subprocess.Popen([sys.executable, "script.py"]) as script:
        try:
            until(lambda: Path("up").exists() and Path("submitted").exists())
            assert cli("cancel", "run", "--all").stdout.count("was cancelled") == 2
            assert script.wait(60) == 0 and not Path("ran").exists()
        finally:
            script.kill()


def test_a_request_that_gets_no_answer_is_withdrawn(run):
    frozen = controller_of("run")
    frozen.suspend()
    try:
        stderr = cli("cancel", "run", 1, "--timeout", 0.2, code=75).stderr
    finally:
        frozen.resume()
    assert "did not answer" in stderr and "withdrawn" in stderr and not os.listdir("run/mailbox")
    assert "been running" in cli("why", "run", 1).stdout and not run.holder.done()


def test_why_says_that_a_run_was_killed(run):
    controller_of("run").send_signal(signal.SIGKILL)
    wait([run.holder])
    assert run.holder.exception().reason == "shutdown"
    assert cli("why", "run", 1).stdout == "task 1 'hold' had not ended when the run did: it was killed\n"


def test_stale_and_malformed_requests_are_never_obeyed():
    def request(**changes):
        return json.dumps({"version": 1, "run": earlier, "action": "cancel", "tasks": [1]} | changes)

    rh.Session("run", cores=1).shutdown()
    earlier, mailbox = read_history(Path("run")).started.time, Path("run/mailbox")
    (mailbox / "left.request").write_text(request())
    (mailbox / "the user's own").touch()
    with rh.Session("run", cores=1) as s:
        assert os.listdir(mailbox) == ["the user's own"] and stat.S_IMODE(mailbox.stat().st_mode) == 0o700
        holder = s.submit(hold, "gate")
        started("gate")
        now = read_history(Path("run")).started.time
        refused = {"earlier run": request(), "version 2": request(run=now, version=2), "cannot read": "{"}
        for name, text in refused.items():
            (mailbox / "draft").write_text(text)
            (mailbox / "draft").rename(mailbox / f"{name}.request")
        for name in refused:
            answer = mailbox / f"{name}.answer"
            until(answer.exists)
            assert name in json.loads(answer.read_text())["refusal"] and stat.S_IMODE(answer.stat().st_mode) == 0o600
        Path("gate").touch()
    assert holder.result() == "released"


def test_children_are_known_by_their_ids_and_end_with_their_parent():
    def parent():
        return rh.context().submit(hold, "gate").result()

    with rh.Session("run", cores=1) as s:
        future = s.submit(parent)
        child = started("gate")
        assert f"its child task {FIRST_CHILD} 'hold'" in cli("why", "run", "parent").stdout
        assert "been running" in cli("why", "run", FIRST_CHILD).stdout
        assert cli("cancel", "run", "--all").stdout.count("was cancelled") == 2
    assert future.cancelled() and is_gone(child)
