"""On the login node: a campaign on one node, which listens on its own loopback, across two jobs."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

RHAPSODY = [sys.executable, "-m", "rhapsody"]


async def campaign():
    async def use(tool, **arguments):
        result = await client.call_tool(tool, arguments)
        return result.content[0].text if result.is_error else result.structured_content

    def square(n, **more):
        return [{"template": "square", "parameters": {"n": n, **more}}]

    server = StdioServerParameters(command=sys.executable, args=[*RHAPSODY[1:], "mcp", "runs/mcp"])
    async with Client(server) as client:
        job = ["--run-dir", "runs/mcp", "--time", "1h", "--max-jobs", "2", "--option=--job-name=mcp", "--submit"]
        subprocess.run([*RHAPSODY, "sbatch", "campaign.yaml", *job], check=True)
        first = await use("status", wait_for_job=120)
        url = json.loads(Path("runs/mcp/api.json").read_text())["url"]
        (task,) = (await use("submit", tasks=square(4)))["tasks"]
        sixteen = int((await use("get_task", id=task["id"], wait=60))["result"]["stdout"])
        gated = [{"shell": "until [ -e gate ]; do sleep 0.1; done"}]
        (gate,) = (await use("submit", tasks=gated))["tasks"]
        request = {"tasks": [square(sixteen)[0] | {"after": [gate["id"]]}], "idempotency_key": "second"}
        (task,) = (await use("submit", **request))["tasks"]
        subprocess.run(["scancel", "--name=mcp", "--batch", "--signal=USR1"], check=True)
        while (between := await use("status"))["takes_work"]:
            await asyncio.sleep(0.1)
        Path("gate").touch()
        second = await use("status", wait_for_job=120)
        again = await use("submit", **request)
        last = await use("get_task", id=task["id"], wait=60)
        await use("shutdown")
    seen = {
        "url": url,
        "first": first,
        "between": between,
        "second": second,
        "task": task,
        "again": again,
        "last": last,
    }
    Path("seen.json").write_text(json.dumps(seen))


asyncio.run(campaign())
