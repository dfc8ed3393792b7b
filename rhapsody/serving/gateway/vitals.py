"""What can be seen of a server from outside: its Prometheus metrics, its use of the CPU, and where it listens."""

import re
import time
from contextlib import suppress
from ipaddress import ip_address
from typing import NamedTuple

import psutil

_WORK = rb"generation_tokens|prompt_tokens|tokens_predicted|n_decode"
_WAITING = rb"num_requests_waiting|requests_deferred|num_queue_reqs"
_RUNNING = rb"num_requests_running|requests_processing|num_running_reqs"
_SAMPLE = re.compile(
    rb"^(?:vllm|llamacpp|sglang)[:_](?:(%s)(?:_total)?|(%s)|(%s))(?:\{.*\})? +(\d+\.?\d*(?:e\+?\d\d?)?)"
    % (_WORK, _WAITING, _RUNNING),
    re.MULTILINE,
)
_COMPUTING_SHARE = 0.1


class Metrics(NamedTuple):
    work: float
    """It grows while the server gets on."""
    waiting: int
    running: int


def read_metrics(text: bytes) -> Metrics | None:
    """None if there is no counter of tokens, as vLLM, llama.cpp and SGLang name them. Series are added up."""
    samples = _SAMPLE.findall(text)
    work, waiting, running = ([float(sample[-1]) for sample in samples if sample[kind]] for kind in range(3))
    return Metrics(sum(work), int(sum(waiting)), int(sum(running))) if work else None


class Effort:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._seconds, self._when = 0.0, time.monotonic()

    def is_computing(self) -> bool:
        """Since the last look."""
        seconds, now = 0.0, time.monotonic()
        for process in _family(self._pid):
            with suppress(psutil.Error):
                seconds += sum(process.cpu_times()[:4])
        share = (seconds - self._seconds) / (now - self._when)
        self._seconds, self._when = seconds, now
        return share > _COMPUTING_SHARE


def open_address(pid: int, port: int) -> str:
    """Where the server listens on this port beyond loopback, if it does."""
    for process in _family(pid):
        with suppress(psutil.Error):
            for link in process.net_connections("tcp"):
                ip = link.laddr.ip if link.laddr and link.laddr.port == port else "127.0.0.1"
                if link.status == psutil.CONN_LISTEN and not ip_address(ip.removeprefix("::ffff:")).is_loopback:
                    return ip
    return ""


def _family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        leader = psutil.Process(pid)
        return [leader, *leader.children(recursive=True)]
    return []
