"""The worker's process."""

import gc
import os
import select
import socket
import sys
import time

from msgspec import json

from rhapsody.messages.allocation import Place
from rhapsody.messages.tasks import Ready, Run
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
    gc.freeze()
    agent.send(Ready())
    for message in agent:
        if not isinstance(message, Run):
            agent.send(Ready())
            continue
        for attempt in message.attempts:
            try:
                os.eventfd_read(tickets)
            except BlockingIOError:
                break
            outcome = executor.execute(message, attempt)
            while unread_output.poll(0):
                time.sleep(0.00005)
            agent.send(outcome)


if __name__ == "__main__":
    encoded_place, *descriptors = sys.argv[1:]
    del sys.argv[1:]  # a task's argparse would stumble over them
    main(json.decode(encoded_place, type=Place), *map(int, descriptors))
