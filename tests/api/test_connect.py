"""`rh.connect`."""

import asyncio
import concurrent.futures
import socket
import threading
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

import rhapsody as rh
from served import out_of_time, serving
from support import MOCK_SERVER, until

GATED = rh.Task(shell="until [ -e gate ]; do sleep 0.02; done; echo through")


@pytest.fixture
def run(api):
    with rh.connect(api.access["url"], api.access["token"]) as run:
        yield run


def test_it_submits_as_a_session_does(run):
    @dataclass
    class Box:
        content: object

    offset = np.arange(100_000)
    first = run.submit(lambda x, times=1: Box(x * times + offset), 2, times=3)
    total = run.submit(lambda boxes: int(boxes["all"][0].content.sum()), {"all": [first]})
    ranks = run.submit(rh.Task(function=lambda: rh.context().rank, ranks=2, after=total))
    echo = run.submit(rh.Task(command=["echo", "{a}"], env={"A": 1}, timeout=60), total, Path("é"))
    assert type(first.result()) is Box and total.result() == (6 + offset).sum() and ranks.result() == [0, 1]
    assert (echo.result().stdout, echo.result().workdir) == (f"{{a}} {total.result()} é\n", Path.cwd())
    assert run.submit(rh.Task(command="seq 500000")).result().stdout.split() == [str(n + 1) for n in range(500_000)]
    assert run.task(total.id).result() == total.result() and total.why().startswith(
        f"task {total.id} '<lambda>' is done"
    )
    assert run.events(run.events()[-2]["cursor"]) == run.events()[-1:]


def test_failures_are_raised_as_in_a_session(run):
    failed = run.submit(lambda: {}["key"])
    with pytest.raises(KeyError, match="key"):
        failed.result()
    assert isinstance(run.submit(print, failed).exception(), rh.DependencyFailed)
    error = run.submit(rh.Task(shell="echo cause >&2; exit 4")).exception()
    assert (error.reason, error.returncode) == ("exit", 4) and "cause" in str(error)
    with pytest.raises(rh.SpecError, match="0 GPUs"):
        run.submit(rh.Task(command="ls", gpus=1))
    with pytest.raises(rh.SpecError, match="only on other posted tasks"):
        run.submit(print, concurrent.futures.Future())
    with pytest.raises(rh.SpecError, match="no posted task"):
        run.task(10**7)


def test_its_futures_are_futures(run):
    futures = [run.submit(abs, -n) for n in range(200)]
    assert sorted(future.result() for future in concurrent.futures.as_completed(futures)) == list(range(200))

    async def awaiting():
        return await run.submit(abs, -3)

    assert asyncio.run(awaiting()) == 3
    wide, queued = run.submit(GATED.options(cores=2)), run.submit(abs, 1)
    until(wide.running)
    assert "waits for 1 core" in queued.why() and queued.cancel() and not wide.cancel()
    called = threading.Event()
    wide.add_done_callback(lambda _: run.submit(abs, 1).result() and called.set())
    assert wide.terminate() and wide.cancelled() and called.wait(60)


def test_services_and_the_store_can_be_passed_to_tasks(run):
    class Scaled:
        def __init__(self, factor):
            self.factor = factor

        def __call__(self, xs):
            return [x * self.factor for x in xs]

        def set(self, factor):
            self.factor = factor

    model = run.start(rh.Service("scaled", model=Scaled, args=(2,), cores=0))
    assert model.call(np.ones(2)).tolist() == [2, 2] and list(model.map(range(100))) == list(range(0, 200, 2))
    assert model.broadcast("set", 3) == [None] and run.service("scaled").submit(1).result() == 3 and model.replicas == 1
    with pytest.raises(TypeError):
        model.call(None)
    run.store.put("..", {"x": np.arange(3)})
    run.submit(lambda model, store: store.put("a/b?", model.call(store.get("..")["x"])), model, run.store).result()
    assert run.store.get("a/b?").tolist() == [0, 3, 6]
    run.store.delete("..")
    with pytest.raises(TimeoutError):
        run.store.get("..", timeout=0.1)
    model.stop()
    for call in (lambda: model.call(1), lambda: run.service("none")):
        with pytest.raises(rh.ServiceUnavailable):
            call()
    server = run.start(rh.Service("mock", command=MOCK_SERVER, path="/v1/completions", cores=0))
    assert isinstance(server.call({"prompt": "a"}), dict)
    server.stop()


def test_a_token_gives_its_role(api):
    with rh.connect(api.run_dir, api.access["agent_token"]) as agent:
        assert agent.submit("say", word="a", times=np.int64(2)).result().stdout == "a|2|calm|"
        assert agent.templates()["say"]["required"] == ["word"]
        with pytest.raises(rh.RhapsodyError, match="only fill in templates"):
            agent.submit(print)
    for arguments, words in [
        ((api.run_dir, "x"), "not one of the tokens"),
        ((api.access["url"],), "needs a token"),
        ((api.access["url"], "x"), "not one of this job's"),
        (("nowhere",), "no run of yours serves"),
    ]:
        with pytest.raises(rh.RhapsodyError, match=words):
            rh.connect(*arguments)


def test_from_another_machine_it_goes_through_the_directory_and_never_to_its_own_loopback(api, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "login")
    monkeypatch.setattr(socket, "create_connection", lambda *_, **__: pytest.fail("it has tried to connect"))
    with rh.connect(api.run_dir) as run:
        assert run.submit(rh.Task(command="echo far")).result().stdout == "far\n"
    assert not [path for path in (api.run_dir / "mailbox").iterdir() if path.suffix == ".call"]


def test_it_waits_for_the_next_job_only_as_long_as_it_was_told():
    with serving(code=75) as api:
        patient, hasty = rh.connect("run", wait=100), rh.connect("run")
        quick, slow = patient.submit(abs, -1), patient.submit(GATED)
        same = hasty.task(slow.id)
        until(slow.running)
        out_of_time(api)
    assert same.exception().reason == "walltime" and "goes on in the next run" in slow.why()
    assert hasty.task(quick.id).result() == 1 and hasty.status()["state"] == "out of time"
    with pytest.raises(rh.RhapsodyError, match="no job serves"):
        hasty.submit(abs, 1)
    with concurrent.futures.ThreadPoolExecutor() as threads:
        between = threads.submit(patient.submit, lambda done, one: (done.stdout, one), slow, quick)
        Path("gate").touch()
        with serving() as api:
            assert between.result().result() == ("through\n", 1) and slow.result().stdout == "through\n"
