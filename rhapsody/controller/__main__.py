"""What a `Session` starts: the keeper of its node, and under it the controller."""

import asyncio
import os
import socket
import sys
from pathlib import Path

from msgspec import json

from rhapsody.controller.controller import Controller
from rhapsody.errors import SpecError
from rhapsody.journal import owner
from rhapsody.messages.control import Aborted, Launch
from rhapsody.messages.values import Failure
from rhapsody.node import keeper
from rhapsody.node.heartbeat import Heartbeat
from rhapsody.wire.connection import Connection


def main(launch: Launch, script: socket.socket) -> None:
    script.set_inheritable(False)
    try:
        owner.claim(Path(launch.run_dir))
    except SpecError as error:
        Connection(script).send(Aborted(Failure("unfit", str(error))))
        return

    def run_controller(heartbeat: Heartbeat) -> None:
        owner.keep_fresh(launch.run_dir)
        asyncio.run(Controller(launch, heartbeat).run(script.dup()))

    try:
        # Both processes keep `script` open to their end, so the script hears of it only when all is cleared up.
        trouble = keeper.keep(run_controller, launch.scratch)
    finally:
        owner.owner_path(launch.run_dir).unlink(missing_ok=True)
    if trouble:
        print(f"The controller {trouble}.", file=sys.stderr, flush=True)
    os._exit(bool(trouble))


main(json.decode(sys.argv[1], type=Launch), socket.socket(fileno=int(sys.argv[2])))
