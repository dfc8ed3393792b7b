"""The worker's process."""

import gc
import os
import select
import signal
import socket
import sys
import time

from msgspec import json

from rhapsody.messages.allocation import Place
from rhapsody.messages.tasks import Attempt, Outcome, Ready, Run
from rhapsody.messages.values import Failure
from rhapsody.node import linux
from rhapsody.runtimes.execute import Executor
from rhapsody.wire.connection import Connection


def main(place: Place, link: int, tickets: int, stdout: int, stderr: int) -> None:
    linux.adopt_orphans()
    for fd in (link, tickets, stdout, stderr):
        os.set_inheritable(fd, False)
    agent = Connection(socket.socket(fileno=link))
    os.register_at_fork(after_in_child=agent.socket.close)
    unread_output = select.poll()
    unread_output.register(stdout, select.POLLIN)
    unread_output.register(stderr, select.POLLIN)
    executor = Executor(place)
    executor.job_signals.outlive(signal.SIGTERM, link)
    gc.freeze()
    agent.send(Ready())
    outcome = Outcome(0)
    for message in agent:
        if not isinstance(message, Run):
            agent.send(Ready())
            continue
        for attempt in message.attempts:
            try:
                os.eventfd_read(tickets)
            except BlockingIOError:
                break
            if attempt.follows and not _hand_over(outcome, attempt):
                outcome = Outcome(attempt.task, failure=Failure("dependency", "did not run"))
            else:
                outcome = executor.execute(message, attempt)
            while unread_output.poll(0):
                time.sleep(0.00005)
            agent.send(outcome)


def _hand_over(last: Outcome, attempt: Attempt) -> bool:
    """Gives an attempt the result of the dependency that it was sent behind, if that ran here and succeeded."""
    if last.task != attempt.follows or last.value is None:
        return False
    given = zip(attempt.needs, attempt.results, strict=True)
    attempt.results = tuple(last.value if need == last.task else result for need, result in given)
    return True


if __name__ == "__main__":
    encoded_place, *descriptors = sys.argv[1:]
    del sys.argv[1:]  # a task's argparse would stumble over them
    main(json.decode(encoded_place, type=Place), *map(int, descriptors))
