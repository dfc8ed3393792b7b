"""The handle through which scripts, tasks and ranks use a service."""

import concurrent.futures
import os
from collections import deque
from collections.abc import Iterable, Iterator
from operator import index
from typing import Any

from msgspec.structs import replace

from rhapsody.client import content, failures, pickling, uses
from rhapsody.client.digest import Keyed
from rhapsody.client.futures import Future
from rhapsody.errors import SpecError
from rhapsody.journal import segments
from rhapsody.messages.allocation import Place
from rhapsody.messages.control import Broadcast, CountReplicas, Question, Reply, Scale, StopService
from rhapsody.messages.services import TAKES_NO_CALLS
from rhapsody.messages.values import Failure
from rhapsody.serving.caller import Caller, Target, fill
from rhapsody.serving.replica import DRAIN_SECONDS

MAP_WINDOW = 512


class ServiceHandle(Keyed):
    """A running service. It can be passed to tasks. Calls wait until a replica is ready."""

    def __init__(
        self, caller: Caller, target: Target, key: bytes = b"", is_pool: bool = False, resumes: bool = False
    ) -> None:
        """A handle that was looked up by name cannot tell a pool. The gateway and the replicas then refuse calls."""
        self.name = target[0]
        self.key = key
        self._own_caller = caller
        self._target = target
        self._is_pool = is_pool
        self._resumes = resumes

    def call(self, value: Any, /) -> Any:
        """The model's output for one input."""
        return self.submit(value).result()

    def submit(self, value: Any, /) -> Future:
        """`call`, as a future."""
        self._refuse_if_pool()
        return self._use().call(self._target, value, self._resumes)

    def map(self, values: Iterable[Any], /) -> Iterator[Any]:
        """The outputs in order. `values` is read only a bounded number of items ahead."""
        self._refuse_if_pool()
        return self._map(values)

    def _map(self, values: Iterable[Any]) -> Iterator[Any]:
        window: deque[Future] = deque()
        try:
            for value in values:
                window.append(self.submit(value))
                while window and (len(window) >= MAP_WINDOW or window[0].done()):
                    yield window.popleft().result()
            while window:
                yield window.popleft().result()
        finally:
            for future in window:
                future.abandon()

    def broadcast(self, method: str, /, *args: Any, **kwargs: Any) -> list[Any]:
        """Calls a method on every replica, between batches, and gives what each returned.

        The latest call of each method is repeated on new replicas before they serve.
        """
        self._refuse_if_pool()
        if not isinstance(method, str):
            raise SpecError(f"broadcast takes the name of a method first, not {method!r:.80}")
        needs: list[concurrent.futures.Future[Any]] = []
        try:
            pickled = pickling.dumps((args, kwargs), needs)
        except Exception as error:
            raise SpecError(f"the arguments of {method!r} cannot be pickled: {failures.summary(error)}") from error
        concurrent.futures.wait(needs)
        arguments = fill(pickled, needs, self._caller.run_dir)
        if isinstance(arguments, Failure):
            raise self._error(arguments)
        place = self._use("broadcast to").place
        blob = segments.to_blob(place.run_dir, place.node, arguments)
        told = content.with_results(content.content_of((method, args, kwargs)), needs, place.run_dir)
        reply = self._ask(Broadcast(0, *self._target, method, blob, told))
        return [pickling.load_value(result, place.run_dir) for result in reply.results or ()]

    def client(self) -> Any:
        """Connects this process's Dask or Ray code to a pool, once a replica is ready.

        Gives a `distributed.Client`, which becomes Dask's default, or what `ray.init` returns.
        """
        client = self._use().pools.client(self._target)
        if isinstance(client, Failure):
            raise self._error(client)
        return client

    def scale(self, replicas: int, /) -> None:
        """Sets the number of replicas, and returns at once. Those that go finish their calls first."""
        if not hasattr(replicas, "__index__") or not 0 < replicas < 2**31:
            raise SpecError(f"a service takes 1 or more replicas, not {replicas!r}. To end it, use stop()")
        self._use("scaled")
        self._ask(Scale(0, *self._target, index(replicas)))

    @property
    def replicas(self) -> int:
        """How many replicas are ready."""
        return self._caller.ask(CountReplicas(0, *self._target)).answer or 0

    def stop(self) -> None:
        """Lets this process's calls finish, ends the replicas, and returns when their resources are free."""
        self._use("stopped")
        ours = [future for future in list(self._caller.pending.values()) if future.target[0] == self.name]
        concurrent.futures.wait(ours, DRAIN_SECONDS)
        self._caller.pools.leave(self._target)
        self._caller.ask(StopService(0, *self._target))
        self._caller.pools.wait_until_gone(self._target)

    def __repr__(self) -> str:
        return f"<service {self.name!r}>"

    def __reduce__(self) -> tuple[object, ...]:
        uses.note(self.name, "passed on its handle of")
        return _reconnect, (self._caller.place, self._target, self.key, self._is_pool)

    @property
    def _caller(self) -> Caller:
        if self._own_caller.forked:
            self._own_caller = Caller.of(self._own_caller.place)
        return self._own_caller

    def _use(self, doubt: str = "") -> Caller:
        """`doubt` names an effect on the service, which a task that replayed would not have."""
        caller = self._caller
        if not caller.is_the_scripts and not uses.note(self.name, doubt):
            caller.report_unseen_use(self.name)
        return caller

    def _refuse_if_pool(self) -> None:
        if self._is_pool:
            raise self._error(TAKES_NO_CALLS)

    def _ask(self, question: Question) -> Reply:
        reply = self._caller.ask(question)
        if reply.failure:
            raise self._error(reply.failure)
        return reply

    def _error(self, failure: Failure) -> BaseException:
        error = failures.to_exception(failure, f"service {self.name!r}", self._caller.run_dir, self.name)
        self._caller.unretrieved.retrieve(None, error)
        return error


def _reconnect(place: Place, target: Target, key: bytes, is_pool: bool = False) -> ServiceHandle:
    uses.note(target[0])
    here = replace(place, node=os.environ.get("RHAPSODY_NODE", place.head))
    return ServiceHandle(Caller.of(here), target, key, is_pool)
