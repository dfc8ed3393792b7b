"""Multiplies by a matrix that it keeps on the GPU."""

import os
import sys
import time

import torch
from aiohttp import web

weights = torch.eye(4096, device="cuda") * 2


async def answer(request):
    order = await request.json()
    total = (torch.full((4096,), float(order["x"]), device="cuda") @ weights).sum().item()
    time.sleep(order.get("sleep", 0))
    return web.json_response({"total": total, "pid": os.getpid()})


app = web.Application()
app.add_routes([web.post("/", answer)])
web.run_app(app, host="127.0.0.1", port=int(sys.argv[1]))
