"""`rhapsody mcp`, with the official client."""

import asyncio
import json
import sys
from pathlib import Path

from mcp import Client, StdioServerParameters

from served import gated, out_of_time, serving


def tools_of(run_dir, *options):
    return Client(StdioServerParameters(command=sys.executable, args=["-m", "rhapsody", "mcp", str(run_dir), *options]))


async def use(client, tool, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result.content
    return result.content[0].text if fails else result.structured_content


def test_it_follows_a_directory_from_before_its_first_job_to_after_its_last(files):
    async def campaign():
        async with tools_of("run") as client:
            assert (await use(client, "status"))["state"] == "not started"
            assert "does not exist" in await use(client, "list_tasks", fails=True)
            with serving("run", "serve.yaml", code=75) as api:
                assert set((await use(client, "status"))["templates"]) == {"say", "typed", "nap"}
                request = {
                    "tasks": [
                        {"function": "work:odd"},
                        gated(Path("gate").absolute(), sandbox=True, files={"a": "text"}),
                    ],
                    "idempotency_key": "k",
                }
                quick, slow = (await use(client, "submit", **request))["tasks"]
                result = (await use(client, "get_task", id=quick["id"], wait=60))["result"]
                assert "Did you mean 'ranks'?" in await use(
                    client, "submit", fails=True, tasks=[{"command": "ls", "rank": 1}]
                )
                await use(client, "call_api", method="PUT", path="/v1/store/a", body=[1])
                assert await use(client, "call_api", method="GET", path="/v1/store/a") == {"value": [1]}
                await use(client, "call_api", fails=True, method="GET", path="/v1/events/stream?a")
                dropped = (await use(client, "submit", tasks=[gated("never")]))["first_id"]
                misspelled = await use(client, "submit", fails=True, tasks=[{"command": "ls"}], idempotencyKey="k")
                assert "Did you mean 'idempotency_key'?" in misspelled
                assert (await use(client, "get_task", fails=True)) == "id: Field required"
                api.running(slow)
                out_of_time(api)
            status = await use(client, "status")
            assert (status["state"], status["takes_work"], status["tasks"]["waiting"]) == ("out of time", False, 2)
            assert (await use(client, "get_task", id=quick["id"]))["result"] == result
            assert "goes on in the next run" in (await use(client, "get_task", id=slow["id"]))["why"]
            assert (await use(client, "read_output", id=slow["id"]))["text"] == "at the gate\n"
            assert (await use(client, "read_output", id=slow["id"], file="a"))["text"] == "text"
            assert (await use(client, "read_output", id=slow["id"], file="."))["files"][0]["name"] == "a"
            assert len((await use(client, "submit", **request))["tasks"]) == 2
            assert "no job serves" in await use(client, "submit", fails=True, tasks=[{"command": "ls"}])
            assert "is withdrawn" in (await use(client, "cancel", id=dropped))["why"]
            Path("gate").touch()
            with serving() as api:
                assert (await use(client, "status", wait_for_job=60))["run"] == 2
                page = await use(client, "list_tasks", ids=[quick["id"], slow["id"]], wait=60)
                assert [task["state"] for task in page["tasks"]] == ["done", "done"]
                assert (await use(client, "get_task", id=dropped, wait=600))["state"] == "cancelled"
                await use(client, "shutdown")
                api.process.wait(60)
            assert (await use(client, "status"))["state"] == "finished"

    asyncio.run(campaign())


def test_a_role_has_only_its_tools_and_replies_are_short(api):
    api.post([{"function": "work:text", "args": [size], "name": "long"} for size in (500_000, *[15_000] * 9)])

    async def session():
        async with tools_of(api.run_dir, "--role", "agent") as client:
            tools = (await client.list_tools()).tools
            assert {tool.name for tool in tools} == {
                "status",
                "get_task",
                "list_tasks",
                "read_output",
                "submit",
                "cancel",
            }
            assert all(tool.description for tool in tools)
            assert "only fill in templates" in await use(client, "submit", fails=True, tasks=[{"command": "ls"}])
            (nap,) = (await use(client, "submit", tasks=[{"template": "nap", "parameters": {"seconds": 50}}]))["tasks"]
            assert (await use(client, "cancel", id=nap["id"]))["state"] == "cancelled"
            page, seen = {"next": 0}, []
            while page["next"] is not None:
                page = await use(client, "list_tasks", name="long", after=page["next"], wait=60)
                seen += page["tasks"]
                assert len(json.dumps(page)) < 41_000
            assert len(seen) == 10 and "500,002 characters" in seen[0]["result_omitted"]

    asyncio.run(session())
