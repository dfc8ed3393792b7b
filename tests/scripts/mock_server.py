"""An LLM server's HTTP side, which does what each request's JSON says."""

import argparse
import asyncio
import json
import os
import sys
from pathlib import Path

from aiohttp import web

parser = argparse.ArgumentParser()
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int)
parser.add_argument("--ready-with", type=Path, help="a file without which /health says 503")
parser.add_argument("--metrics", action="store_true")
parser.add_argument("--note", nargs="*", default=[])
options = parser.parse_args()
tokens = running = 0
is_frozen = is_sick = False


async def health(request):
    if is_sick:
        return web.Response(status=503)
    return web.Response(status=503 if options.ready_with and not options.ready_with.exists() else 200)


async def metrics(request):
    text = f'vllm:generation_tokens_total{{model_name="m"}} {tokens}\nvllm:num_requests_running {running}\n'
    return web.Response(text=text, status=200 if options.metrics else 404)


async def until_there(path):
    while not Path(path).exists():
        await asyncio.sleep(0.01)


async def answer(request):
    global running, tokens, is_frozen, is_sick
    if request.headers.get("Authorization") != f"Bearer {os.environ['RHAPSODY_SERVER_KEY']}":
        return web.Response(status=401)
    order = await request.json()
    running += 1
    try:
        if log := order.get("log"):
            with open(f"{log}.log", "a") as file:
                print(order.get("prompt"), file=file)
        if order.get("freeze") == os.getpid():
            is_frozen = True
        if is_frozen:
            await asyncio.Event().wait()
        is_sick |= order.get("sicken") == os.getpid()
        if is_sick:
            return web.Response(status=500)
        if order.get("die") in (True, os.getpid()):
            os._exit(9)
        if order.get("stream"):
            return await stream(request, order)
        await hold(order)
        for _ in range(order.get("tokens", 0)):
            await asyncio.sleep(0.1)
            tokens += 1
        await asyncio.sleep(order.get("sleep", 0))
        tokens += 1
        about = {"pid": os.getpid(), "node": os.environ.get("RHAPSODY_NODE"), "note": options.note}
        choices = [{"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "whole"}}]
        body = about | {"prompt": order.get("prompt"), "path": request.path_qs, "choices": choices}
        return web.json_response(body, status=order.get("status", 200))
    finally:
        running -= 1


async def hold(order):
    if gate := order.get("hold"):
        Path(f"{gate}.pid").write_text(str(os.getpid()))
        os.rename(f"{gate}.pid", f"{gate}.started")
        try:
            await until_there(gate)
        except asyncio.CancelledError:
            Path(f"{gate}.cancelled").touch()
            raise


async def stream(request, order):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for word in ("one", "two", "three"):
        chunk = {"choices": [{"index": 0, "delta": {"content": word}}]}
        await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
        await hold(order)
    await response.write(b"data: [DONE]\n\n")
    return response


print("mock server of rank", os.environ["RHAPSODY_RANK"], *options.note, file=sys.stderr)
app = web.Application(client_max_size=1 << 30)
app.add_routes([web.get("/health", health), web.get("/metrics", metrics), web.post("/{path:.*}", answer)])
web.run_app(app, host=options.host, port=options.port, print=None, handler_cancellation=True, shutdown_timeout=0.1)
