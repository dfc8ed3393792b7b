"""Servers and the store on three nodes, of which one dies."""

import concurrent.futures as cf
import json
import os
import socket
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import psutil

import rhapsody as rh
from support import MOCK_SERVER, as_npy, cli, from_npy, http, is_gone, save_results, started, until

LARGE = 3_000_000


def on_each_node(function):
    by_rank = s.submit(rh.Task(function=lambda: (rh.context().node, function()), ranks=3, ranks_per_node=1))
    return dict(by_rank.result())


def urls():
    def ask():
        url, token = os.environ["RHAPSODY_SERVICE_LLM_URL"], os.environ["RHAPSODY_TOKEN"]
        answered_on = {json.loads(http(url, token, {})[1])["node"] for _ in range(9)}
        return urlsplit(url).hostname, sorted(answered_on), http(url, token, {"stream": True})[1].count(b"data:")

    return on_each_node(ask)


def strangers():
    """What another node gets from each port of the script's node."""
    pid = until(lambda: (reply := llm.call({}))["node"] == socket.gethostname() and reply["pid"])
    (port,) = [link.laddr.port for link in psutil.Process(pid).net_connections() if link.status == "LISTEN"]
    store = on_each_node(lambda: os.environ["RHAPSODY_STORE_URL"])[socket.gethostname()]

    def knock(url=llm.url):
        with socket.socket() as direct:
            is_refused = direct.connect_ex((urlsplit(url).hostname, port)) != 0
        return is_refused, http(url, None, {})[0], http(url + "/metrics")[0], http(store + "/key")[0]

    return on_each_node(knock)["n02"]


def open_to_all():
    return s.start(rh.Service("open", command=[*MOCK_SERVER, "--host", "0.0.0.0"], cores=0)).call({})


def gang():
    command = [*MOCK_SERVER, "--note", "{rank}/{size}", "{head}", "{head_port}"]
    service = s.start(rh.Service("gang", command=command, cores=0, ranks=3, ranks_per_node=1))
    first = service.call({})
    until(lambda: f"2/3 {first['note'][1]} {first['note'][2]}" in cli("logs", s.run_dir, "gang").stdout)
    service.stop()
    return first["note"][:2], first["node"]


def values():
    def exchange():
        ctx, url, token = rh.context(), os.environ["RHAPSODY_STORE_URL"], os.environ["RHAPSODY_TOKEN"]
        for turn in range(3):
            ctx.store.put(f"large/{ctx.node}", np.full(LARGE, turn + int(ctx.node[1:])))
            http(f"{url}/small/{ctx.node}", token, as_npy(np.array(turn)), "PUT")
            ctx.comm.Barrier()
            large = [int(ctx.store.get(f"large/{node}").mean()) for node in nodes]
            small = [int(ctx.store.get(f"small/{node}")) for node in nodes]
            over_http = [int(from_npy(http(f"{url}/large/{node}", token)[1]).mean()) for node in nodes]
            ctx.comm.Barrier()
        return large, small, over_http

    return on_each_node(exchange)


def daemon_loss():
    """Of the node that is the home of some keys, whose values are on another."""

    def kill_daemon():
        if rh.context().node == "n02":
            (daemon,) = [
                one for one in psutil.process_iter(["cmdline"]) if "StoreDaemon" in "".join(one.info["cmdline"])
            ]
            daemon.kill()
            until(lambda: is_gone(daemon.pid))

    for number in range(12):
        s.store.put(f"kept/{number}", np.full(10_000, number))
    on_each_node(kill_daemon)
    return [int(s.store.get(f"kept/{number}")[0]) for number in range(12)]


def node_loss():
    def outcome(key):
        try:
            return np.mean(s.store.get(key))
        except rh.RhapsodyError as error:
            return "lost" if "lost" in str(error) else str(error)

    on_each_node(lambda: rh.context().store.put(f"own/{rh.context().node}", np.ones(LARGE)))
    for number in range(30):
        s.store.put(f"spread/{number}", 1)
    with cf.ThreadPoolExecutor(12) as threads:
        waits = [threads.submit(s.store.get, f"later/{number}") for number in range(9)]
        calls = [llm.submit({"hold": os.path.abspath(f"call{number}")}) for number in range(3)]
        for number in range(3):
            started(f"call{number}")
        subprocess.run(["cluster-node", "kill", "n03"], check=True)
        for number in range(3):
            Path(f"call{number}").touch()
        own = [outcome(f"own/{node}") for node in nodes]
        spread = [outcome(f"spread/{number}") for number in range(30)]
        for number in range(9):
            s.store.put(f"later/{number}", number)
        later = [wait.result() for wait in waits]
    s.store.put("own/n03", 5)
    answered_on = sorted({call.result()["node"] for call in calls})
    return {"own": own, "spread": spread, "later": later, "again": outcome("own/n03"), "calls": answered_on}


with rh.Session("run") as s:
    nodes = [node.name for node in s.allocation.nodes]
    llm = s.start(rh.Service("llm", command=MOCK_SERVER, replicas=3, cores=0, routing="round_robin"))
    until(lambda: llm.replicas == 3)
    save_results(urls, strangers, open_to_all, gang, values, daemon_loss, node_loss)
