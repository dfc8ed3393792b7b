"""How every process of a pool starts: it moves to its grant, and only then imports its engine."""

import faulthandler
import os
import socket
import sys
import traceback
from collections.abc import Iterator
from pkgutil import resolve_name

from rhapsody.client import import_path
from rhapsody.messages.base import Message
from rhapsody.messages.services import StartEngine
from rhapsody.node import enforce
from rhapsody.wire.connection import Connection


def main(link: int) -> None:
    faulthandler.enable()
    os.set_inheritable(link, False)
    agent = Connection(socket.socket(fileno=link))
    commands: Iterator[Message] = iter(agent)
    start = next(commands)
    assert isinstance(start, StartEngine)
    if start.slot and start.slot.cpus:
        enforce.pin(start.slot.cpus)
    serve = resolve_name(start.entry)
    os.chdir(start.plan.workdir)
    import_path.adopt(start.plan.import_path)
    serve(start, agent, commands)


if __name__ == "__main__":
    try:
        main(int(sys.argv.pop()))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)  # an engine's own shut-down waits for users' threads, and the agent ends what we leave
