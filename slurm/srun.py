"""Steps: one that brings up the other nodes, and one per MPI launch."""

import re
from collections.abc import Mapping

NODE_STEP = "--job-name=rhapsody-node"

# srun reads most other variables as options, and MPI libraries take them as a sign of having been launched.
_OF_THE_JOB = re.compile(
    r"SLURM_(JOBID|CONF|CONF_SERVER|CLUSTER_NAME|MPI_TYPE|NETWORK|RESTART_COUNT|SUBMIT_\w+|ARRAY_\w+"
    r"|JOB_(ID|NAME|ACCOUNT|PARTITION|QOS|USER|UID|GID|NODELIST|CPUS_PER_NODE|START_TIME|END_TIME))"
)
_OF_A_LAUNCH = ("SLURM_", "SRUN_", "PMI_", "OMPI_COMM_WORLD_")
_OF_PMIX = re.compile(r"PMIX_(?!MCA_)")


def without_step(env: Mapping[str, str]) -> dict[str, str]:
    """The environment less all that describes a step, or the batch script's own place in the job."""
    return {
        name: value
        for name, value in env.items()
        if _OF_THE_JOB.fullmatch(name) or not (name.startswith(_OF_A_LAUNCH) or _OF_PMIX.match(name))
    }


def node_step(hostfile: str, nodes: int, gpus: int) -> list[str]:
    """One process on each node, which sees all that the job has there. It outlives the loss of a node.

    Its standard output gets a line that starts with a node's name when that node's process has ended.
    """
    return [
        *_step(nodes, gpus),
        f"--nodes={nodes}",
        NODE_STEP,
        f"--nodelist={hostfile}",
        "--ntasks-per-node=1",
        "--no-kill",
        "--kill-on-bad-exit=0",
        "--wait=0",
        "--mpi=none",
        "--input=all",
        # Since the step goes on, only this line tells of a process that could not even start.
        *("sh", "-c", 'trap : TERM USR1; "$@"; echo "$SLURMD_NODENAME its process exited with code $?"', "sh"),
    ]


def mpi_step(hostfile: str, ranks: int, gpus: int, plugin: str | None) -> list[str]:
    """`hostfile` has a line per rank. Ranks pin themselves, since Slurm cannot be told which cores to use."""
    return [
        *_step(ranks, gpus),
        f"--nodelist={hostfile}",
        "--distribution=arbitrary",  # since Slurm 23.11, an error together with --nodes
        "--kill-on-bad-exit=1",
        "--wait=0",
        "--input=none",
        *([f"--mpi={plugin}"] if plugin else []),
    ]


def _step(tasks: int, gpus: int) -> list[str]:
    # No --cpus-per-task: it implies --exact, which would confine the step to cores of Slurm's choosing.
    return [
        "srun",
        "--overlap",
        "--quiet",
        "--export=ALL",
        "--cpu-bind=none",
        f"--ntasks={tasks}",
        f"--gres=gpu:{gpus}" if gpus else "--gres=none",
    ]
