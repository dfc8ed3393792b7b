"""One rank of a warm gang. While idle it blocks on a socket, since a rank that waits in MPI spins."""

import os
import sys
from collections import deque

from mpi4py import MPI
from msgspec import json
from msgspec.structs import replace

from rhapsody.messages.allocation import Place
from rhapsody.messages.control import Goodbye
from rhapsody.messages.tasks import Ready, Run
from rhapsody.runtimes.execute import Executor
from rhapsody.runtimes.output import END_MARK
from rhapsody.wire import sockets
from rhapsody.wire.connection import Connection

_KEPT_COMMUNICATORS = 8


def _free(comm: MPI.Comm) -> None:
    """MPI would hand its unreceived messages, which have arrived by now, to the next communicator."""
    status = MPI.Status()
    while message := comm.Improbe(status=status):
        message.Recv(bytearray(status.Get_count(MPI.BYTE)))
    comm.Free()


def main(agents_place: Place, name: str) -> None:
    place = replace(agents_place, node=os.environ["RHAPSODY_NODE"])
    agent = Connection(sockets.dial(place, agents_place.node, name))
    executor = Executor(place)
    used: deque[MPI.Comm] = deque()
    agent.send(Ready(MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size))
    for run in agent:
        assert isinstance(run, Run)
        executor.move_to(run.grant)
        for attempt in run.attempts:
            # A communicator of its own keeps one task's stray messages from the next.
            comm = MPI.COMM_WORLD.Dup()
            outcome = executor.execute(run, attempt, comm)
            if MPI.Is_finalized():
                agent.send(Goodbye())
            elif outcome.failure is None and comm != MPI.COMM_NULL:
                used.append(comm)
                if len(used) > _KEPT_COMMUNICATORS:
                    _free(used.popleft())
            os.write(1, END_MARK)
            os.write(2, END_MARK)
            agent.send(outcome)
    os._exit(0)  # MPI_Finalize would wait for peers that may be gone


if __name__ == "__main__":
    encoded_place, socket_name = sys.argv[1:]
    del sys.argv[1:]
    main(json.decode(encoded_place, type=Place), socket_name)
