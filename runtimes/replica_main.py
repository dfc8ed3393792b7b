"""What a replica's process runs."""

import faulthandler
import os
import sys
import traceback
from contextlib import suppress

from msgspec import json

from rhapsody.client import failures
from rhapsody.client.snapshot import Restorer
from rhapsody.context import Context
from rhapsody.journal import segments
from rhapsody.messages.allocation import Place
from rhapsody.messages.evidence import NO_TASK
from rhapsody.messages.services import ReplicaGone, ReplicaLoaded, ReplicaUp, StartReplica
from rhapsody.messages.surroundings import surroundings_of
from rhapsody.messages.values import Failure
from rhapsody.node import enforce
from rhapsody.serving.replica import ReplicaLoop
from rhapsody.wire import addresses, sockets
from rhapsody.wire.connection import Connection


def main(encoded_place: str, replica: str) -> None:
    place, name = json.decode(encoded_place, type=Place), sockets.replica_socket(int(replica))
    agent = Connection(sockets.dial(place, place.node, f"{name}-agent"))
    start = next(iter(agent))
    assert isinstance(start, StartReplica)
    agent.send(ReplicaUp(os.getpid()))
    try:
        _settle_in(start, place)
        assert start.plan.model
        model = Restorer(place.run_dir).restore(start.plan.model)()
    except BaseException as error:
        traceback.print_exc()
        failure = Failure("raised", f"could not build its model on {place.node}: {failures.summary(error)}")
        agent.send(ReplicaGone(start.replica, failure))
        return
    listener = sockets.listen(place, name)
    agent.send(ReplicaLoaded(start.replica))
    try:
        ReplicaLoop(model, start.plan.max_batch, place, agent, listener).run()
    except BaseException:
        traceback.print_exc()
    agent.socket.close()


def _settle_in(start: StartReplica, place: Place) -> None:
    log = segments.service_log(place.run_dir, start.plan.name, start.replica)
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout = sys.stderr = open(2, "w", buffering=1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    faulthandler.enable()
    with suppress(PermissionError):  # it leads a group already, and is then found by descent
        os.setsid()
    if start.grant[0].cpus:
        enforce.pin(start.grant[0].cpus)
    if not surroundings_of(start.plan):  # or it was started with them, and setup may have added to `env`
        os.environ.update(enforce.slot_variables(start.grant[0], start.plan.env))
    enforce.adopt_addresses(addresses.read(place.scratch), NO_TASK)
    os.chdir(start.plan.workdir)
    del sys.argv[1:]
    Context.current = Context(place, attempt=1)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # a model's threads must not keep it
