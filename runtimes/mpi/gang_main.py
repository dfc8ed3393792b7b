"""One rank of a warm gang. While idle it blocks on a socket, since a rank that waits in MPI spins."""

import os
import sys

from msgspec import json
from msgspec.structs import replace

from rhapsody.messages.allocation import Place
from rhapsody.messages.control import Goodbye
from rhapsody.messages.tasks import Ready, Run
from rhapsody.runtimes.execute import Executor
from rhapsody.runtimes.output import END_MARK
from rhapsody.wire import sockets
from rhapsody.wire.connection import Connection


def main(agents_place: Place, name: str) -> None:
    # Here, since multiprocessing imports this module again in the processes that a task spawns.
    from rhapsody.runtimes.mpi.communicators import Communicators

    place = replace(agents_place, node=os.environ["RHAPSODY_NODE"])
    agent = Connection(sockets.dial(place, agents_place.node, name))
    executor, communicators = Executor(place), Communicators()
    agent.send(Ready(communicators.rank, communicators.size))
    for run in agent:
        assert isinstance(run, Run)
        for attempt in run.attempts:
            outcome = executor.execute(run, attempt, communicators.fresh())
            if communicators.finalized():
                agent.send(Goodbye())
            os.write(1, END_MARK)
            os.write(2, END_MARK)
            agent.send(outcome)
    os._exit(0)  # MPI_Finalize would wait for peers that may be gone


if __name__ == "__main__":
    encoded_place, socket_name = sys.argv[1:]
    del sys.argv[1:]
    main(json.decode(encoded_place, type=Place), socket_name)
