"""What a launcher starts for each rank: enforces the rank's slot, runs its program, and says how that ended.

It runs as a plain script on the standard library, since every rank of every launch pays for its start.
"""

import binascii
import marshal
import os
import sys
import zlib

TABLE = "RHAPSODY_RANKS"
_RANK_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "SLURM_PROCID")
_SIZE_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_SIGKILL = 9

Row = tuple[str, tuple[int, ...], dict[str, str]]
"""A rank's node, affinity and variables."""


def encode_table(rows: list[Row], wiring: tuple[str, ...]) -> str:
    """`wiring` names variables of which the program's MPI needs one in order to find its peers."""
    return binascii.b2a_base64(zlib.compress(marshal.dumps((rows, wiring))), newline=False).decode()


def first_failure(stderr: bytes) -> tuple[str, int | str] | None:
    """Which rank failed first, and its return code or why it could not start."""
    import re

    match = re.search(
        r"rhapsody: (rank \S+ on \S+) (?:ended with (-?\d+)|(could not start: .*))",
        stderr.decode(errors="replace"),
    )
    return match and (f"({match[1]})", match[3] or int(match[2]))


def _fail(rank: object, node: str, what: str, code: int) -> None:
    os.write(2, f"rhapsody: rank {rank} on {node} {what}\n".encode(errors="backslashreplace"))
    if "HYDI_CONTROL_FD" in os.environ or "MPI_LOCALRANKID" in os.environ:
        os.kill(os.getpid(), _SIGKILL)  # MPICH's launcher ends the other ranks only after a signal
    os._exit(code)


def main(argv: list[str]) -> None:
    env = os.environ
    rows, wiring = marshal.loads(zlib.decompress(binascii.a2b_base64(env.pop(TABLE))))
    rank = next((int(env[name]) for name in _RANK_VARIABLES if name in env), None)
    size = next((int(env[name]) for name in _SIZE_VARIABLES if name in env), len(rows))
    unwired = rank is None or (wiring and not any(name in env for name in wiring))
    if size != len(rows) or (unwired and len(rows) > 1):
        cause = f"its launcher did not join the {len(rows)} ranks into one MPI world"
        _fail(
            "?",
            os.uname().nodename,
            f"could not start: {cause}. Name the right one with mpi= (srun's --mpi)",
            1,
        )
    rank = rank or 0
    node, cpus, variables = rows[rank]
    env.update(variables, RHAPSODY_NODE=node, RHAPSODY_RANK=str(rank), RHAPSODY_SIZE=str(len(rows)))
    try:
        os.sched_setaffinity(0, cpus)
        # Python ignores SIGPIPE and SIGXFSZ, and a program must not inherit that.
        program = os.posix_spawnp(argv[0], argv, env, setsigdef=(13, 25))
    except OSError as error:
        _fail(rank, node, f"could not start: {error}", 127)
    if code := os.waitstatus_to_exitcode(os.waitpid(program, 0)[1]):
        _fail(rank, node, f"ended with {code}", code if code > 0 else 128 - code)


if __name__ == "__main__":
    main(sys.argv[1:])
