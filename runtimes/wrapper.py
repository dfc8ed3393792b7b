"""The base of runtimes that change how a task is called, and leave its processes to the built-in ones."""

import pickle
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from msgspec.structs import replace

from rhapsody import plugins
from rhapsody.client import pickling
from rhapsody.client.coroutines import awaited
from rhapsody.client.digest import hash_bytes
from rhapsody.messages.plugins import Host, Runner, pause_runner
from rhapsody.messages.tasks import Run
from rhapsody.messages.values import Blob


class Wrapper:
    """Override `call`, `command` or both. Grants, ranks, output, timeouts and cancelling work as without it."""

    @staticmethod
    def call(function: Callable[[], Any]) -> Any:
        """Runs in the task's process, once per rank. `function` has its arguments, and this gives the result."""
        return function()

    @staticmethod
    def command(argv: list[str]) -> list[str]:
        """Runs in the node's agent, so it must be quick. The arguments of `submit` follow what it gives."""
        return argv

    def __init__(self, host: Host, first: Run) -> None:
        self._run_dir = host.place.run_dir
        # It reports in its own name, which a plug-in's host does not mind.
        self._runner = _built_in(first)(host, first)

    @staticmethod
    def flavour(run: Run) -> Hashable:
        return _built_in(run), _built_in(run).flavour(run)

    def run(self, run: Run) -> None:
        template, salt = run.template, run.template.runtime.encode()
        if code := template.function:
            pickled = pickle.dumps(pickling.Call(_wrap, template.runtime, code.pickled, self._run_dir))
            template = replace(template, function=replace(code, pickled=pickled, digest=hash_bytes(code.digest + salt)))
        else:
            template = replace(template, command=_checked(self.command(list(template.command))))
        self._runner.run(replace(run, template=template))

    def recall(self) -> None:
        self._runner.recall()

    def kill(self, task: int) -> None:
        self._runner.kill(task)

    def pause(self, paused: bool) -> int | None:
        return pause_runner(self._runner, paused)

    def close(self) -> None:
        self._runner.close()


def _built_in(run: Run) -> type[Runner]:
    name = plugins.usual_runtime(run.template.function is not None, bool(run.template.shape.ranks))
    runtime: type[Runner] = plugins.load("runtimes", name)
    return runtime


def _checked(argv: Any) -> tuple[str, ...]:
    if not (isinstance(argv, list | tuple) and argv and all(isinstance(word, str) for word in argv)):
        raise TypeError(f"command() must return a list of texts, not {argv!r:.80}")
    return tuple(argv)


def _wrap(runtime: str, pickled: Blob, run_dir: str) -> Callable[..., Any]:
    """In the task's process."""
    return partial(_call, plugins.load("runtimes", runtime), pickling.load_value(pickled, run_dir))


def _call(wrapper: type[Wrapper], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.call(lambda: awaited(function(*args, **kwargs)))
