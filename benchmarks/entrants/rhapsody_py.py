"""rhapsody-py on a process pool. Its Dragon back end spins, so it needs more cores than it has workers."""

import asyncio
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import timing
from workloads import WORKERS, echo

# isort: off
# This `rhapsody` is the peer's, which the import sorter would take for ours.
from rhapsody.api import ComputeTask, Session
from rhapsody.backends import ConcurrentExecutionBackend


def noop(scratch: Path) -> list[float]:
    async def run(inputs: range) -> list[int]:
        futures = await session.submit_tasks([ComputeTask(function=echo, args=(x,)) for x in inputs])
        return [(await future)["return_value"] for future in futures]

    with asyncio.Runner() as runner:
        backend = runner.run(ConcurrentExecutionBackend.create(ProcessPoolExecutor(WORKERS)))
        session = Session([backend], work_dir=str(scratch))
        try:
            return timing.burst_rates(lambda inputs: runner.run(run(inputs)))
        finally:
            runner.run(session.close())
