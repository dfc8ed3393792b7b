"""Starts a command's store, then the ranks: its own children on one node, and a step on several.

It leads a process group, and runs on the standard library alone.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from typing import NoReturn

from rhapsody.runtimes.mpi import rank
from rhapsody.runtimes.torch import store


def main() -> None:
    server_argv, srun = json.loads(sys.argv[2])
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # Slurm's warning is for the ranks
    server = None
    if server_argv:
        reserved = store.reserve(os.environ["MASTER_ADDR"])
        server = _start_store(server_argv, reserved)
        os.environ.update(MASTER_PORT=str(reserved.getsockname()[1]), TORCHELASTIC_USE_AGENT_STORE=str(bool(server)))
    step = subprocess.Popen(srun) if srun else None
    running = {step.pid} if step else _fork_ranks()
    code = 0
    while running and not code:
        pid, status = os.wait()
        running.discard(pid)
        code = os.waitstatus_to_exitcode(status)
        if server and pid == server.pid:
            print(f"rhapsody: the rendezvous store ended with {code}", file=sys.stderr, flush=True)
            code = code or 1
    if code:
        _fail(code, step if running else None)
    if server:
        server.kill()
        server.wait()


def _start_store(argv: list[str], reserved: socket.socket) -> "subprocess.Popen[bytes] | None":
    """None if that Python has no torch. Rank 0 then opens the store itself, on the reserved port."""
    ours, theirs = socket.socketpair()
    with ours:
        with theirs:
            fds = (reserved.fileno(), theirs.fileno())
            server = subprocess.Popen([*argv, *map(str, fds)], pass_fds=fds)
        if ours.recv(1):
            return server
    server.wait()
    return None


def _fork_ranks() -> set[int]:
    argv, rows, _, scratch = rank.take_table()
    pids = set()
    for number in range(len(rows)):
        if not (pid := os.fork()):
            rank.supervise(argv, number, rows, scratch)
        pids.add(pid)
    return pids


def _fail(code: int, step: "subprocess.Popen[bytes] | None") -> NoReturn:
    """Whoever started us ends what survives this, but only a living srun can end ranks on other nodes."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.killpg(os.getpid(), signal.SIGTERM)
    if step:
        step.wait()
    os._exit(code if code > 0 else 128 - code)
