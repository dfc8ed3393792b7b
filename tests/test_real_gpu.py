"""For `pytest -m gpu`, on a machine with one NVIDIA GPU and torch."""

import json
import os
import signal
import subprocess
import sys
from itertools import repeat

import numpy as np
import pytest

import rhapsody as rh
from rhapsody.policies import Autoscale
from support import ROOT, as_npy, from_npy, http, until

pytestmark = pytest.mark.gpu

SERVER = [sys.executable, ROOT / "tests/scripts/gpu_server.py", "{port}"]


@pytest.fixture
def s():
    with rh.Session(policies=[Autoscale(up=0.2)]) as session:
        yield session


def used_megabytes():
    return int(subprocess.check_output(["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]))


def visible():
    import torch

    return torch.cuda.device_count()


def hoard():
    import torch

    torch.hoard = torch.empty(int(0.7 * torch.cuda.mem_get_info()[1]), dtype=torch.uint8, device="cuda")
    return os.getpid()


class Doubler:
    def __call__(self, arrays):
        import torch

        return list((torch.from_numpy(np.stack(arrays)).cuda() * 2).cpu().numpy())


def test_only_a_task_that_asks_for_the_gpu_sees_it(s):
    assert [node.gpus for node in s.allocation.nodes] == [1]
    assert [s.submit(rh.Task(function=visible, gpus=gpus)).result() for gpus in (0, 1, 0.5, 0)] == [0, 1, 1, 0]


def test_a_task_gets_the_memory_that_a_warm_worker_had(s):
    first = s.submit(rh.Task(function=hoard, gpus=1)).result()
    assert s.submit(rh.Task(function=hoard, gpus=1, env={"OTHER": "1"})).result() != first


def test_torch_ranks_use_nccl(s):
    def total():
        import torch
        import torch.distributed as dist

        dist.init_process_group("nccl")
        dist.all_reduce(tensor := torch.ones(1, device="cuda"))
        return tensor.item()

    assert s.submit(rh.Task(function=total, ranks=1, gpus=1, runtime="torch")).result() == [1]


def test_a_model_on_the_gpu_answers_over_http_and_a_task_computes_on_the_stores_array(s):
    def total():
        import torch

        return torch.as_tensor(rh.context().store.get("field")).cuda().sum().item()

    model = s.start(rh.Service("model", model=Doubler, gpus=0.5))
    assert from_npy(http(model.url, s.token, as_npy(np.arange(3.0)))[1]).tolist() == [0, 2, 4]
    s.store.put("field", np.ones(8 << 20))
    assert s.submit(rh.Task(function=total, gpus=0.5)).result() == 8 << 20


def test_servers_share_the_gpu_yield_it_to_a_task_and_free_its_memory(s):
    before = used_megabytes()
    server = s.start(rh.Service("server", command=SERVER, gpus=0.5, replicas=(1, 4), max_batch=1))
    outputs = server.map(repeat({"x": 1, "sleep": 0.02}), window=16)

    def serve_until(condition):
        until(lambda: next(outputs)["total"] == 8192 and condition(), 120)

    serve_until(lambda: server.replicas == 2)
    task = s.submit(rh.Task(function=lambda handle: (visible(), handle.replicas), gpus=0.5), server)
    serve_until(task.done)
    assert task.result() == (1, 1)
    serve_until(lambda: server.replicas == 2)
    os.kill(next(outputs)["pid"], signal.SIGKILL)
    assert [next(outputs)["total"] for _ in range(50)] == [8192] * 50
    outputs.close()
    server.stop()
    assert used_megabytes() < before + 100


def test_the_doctor_finds_the_gpu_working():
    done = subprocess.run([sys.executable, "-m", "rhapsody", "doctor", "--json"], capture_output=True)
    assert [check["status"] for check in json.loads(done.stdout)["checks"] if check["check"] == "gpus"] == ["ok"]
