"""Closed by default: nothing phones home, nothing answers strangers, and nothing outlives the run."""

import ipaddress
import os
import re
import shutil
import signal
import socket
import ssl
import stat
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import rhapsody as rh
from support import ROOT, controller_of, is_gone, need, status, until

GUESS = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "guess"}

ONE_CALL = """
import rhapsody as rh

class Echo:
    def __call__(self, inputs):
        return inputs

with rh.Session() as s:
    assert s.start(rh.Service("echo", model=Echo)).call(1) == 1
"""

WITH_POOLS = """
    arrays, graphs = (s.start(rh.Service(engine, runtime=engine, cores=0)) for engine in ("dask", "ray"))
    assert arrays.client().submit(abs, -1).result() == 1
    graphs.client()
    import ray
    assert ray.get(ray.remote(lambda: 1).remote()) == 1
"""


class Echo:
    def __call__(self, inputs):
        return inputs


def marked(mark):
    """Ray overwrites the environment of its processes with their titles, so those are known by their parents."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == mark:
                found += [process, *process.children(recursive=True)]
    return set(found)


def of_the_living(processes, attribute):
    """Workers come and go."""
    values = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            values.append(getattr(process, attribute)())
    return values


def shared_memory_of(processes):
    paths = set()
    for process in processes:
        with suppress(psutil.Error):
            paths |= {region.path for region in process.memory_maps() if region.path.startswith("/dev/shm/")}
            paths |= {link.laddr for link in process.net_connections("unix") if link.laddr.startswith("/")}
    return {path for path in paths if os.path.exists(path)}


@pytest.mark.parametrize("victim", ["script", pytest.param("controller", marks=pytest.mark.soak)])
def test_nothing_is_left_after_kill_9(victim):
    mark = uuid.uuid4().hex
    env = os.environ | {"TEST_MARK": mark, "RHAPSODY_CORES": "6", "WITH_LAMMPS": shutil.which("lmp") or ""}
    Path("tmp").mkdir()
    env |= {"WITH_POOLS": "1", "TMPDIR": os.path.abspath("tmp")}
    script = subprocess.Popen([sys.executable, ROOT / "tests/scripts/everything_at_once.py"], env=env)
    until(lambda: Path("up").exists() or script.poll() is not None, 180)
    fork = int(Path("up").read_text().split()[1])
    try:
        processes = {process for process in marked(mark) if process.pid != fork}
        files = shared_memory_of(processes)
        names = of_the_living(processes, "name")
        assert {"raylet", "gcs_server", "sleep"} <= set(names) and names.count("raylet") == 3
        assert any("mpich" in path for path in files) and any(path.endswith("/gateway") for path in files)
        (spill,) = Path("tmp").glob("rhapsody-spill-*")
        os.kill(script.pid if victim == "script" else controller_of("run").pid, signal.SIGKILL)
        assert script.wait(60) != 0
        until(lambda: all(is_gone(process.pid) for process in processes))
        assert [path for path in files if os.path.exists(path)] == [] and not spill.exists()
        assert status("run")["state"] in ("aborted", "killed") and status("run")["tasks"]["running"] == 0
    finally:
        os.kill(fork, signal.SIGKILL)
        script.kill()


def test_ray_and_dask_send_nothing_outside_and_take_no_fixed_port():
    need("strace", "ip", root=True)
    Path("script.py").write_text(
        ONE_CALL + WITH_POOLS + '    open("worked", "w").close()\nopen("ended", "w").close()\n'
    )
    subprocess.run([ROOT / "tests/bin/offline", ROOT / "tests/bin/traced", sys.executable, "script.py"], timeout=220)
    assert Path("worked").exists()
    calls = re.findall(r'(\w+)\(\d+, .*sin6?_port=htons\((\d+)\).*?"([\da-f.:]+)"', Path("trace").read_text())
    assert {"bind", "connect"} <= {call for call, _, _ in calls}
    addresses = {ipaddress.ip_address(address.removeprefix("::ffff:")) for _, _, address in calls}
    assert [address for address in addresses if not address.is_loopback] == []
    assert {port for call, port, _ in calls if call == "bind"} == {"0"}


def test_two_runs_at_once_keep_to_their_own_ray_while_its_default_ports_are_taken():
    Path("script.py").write_text(ONE_CALL)
    held = []
    for port in (6379, 8265, 10001, 44227, 52365):
        with suppress(OSError):  # taken already, which does as well
            held.append(socket.create_server(("127.0.0.1", port)))
            held[-1].setblocking(False)
    env = os.environ | {"RAY_ADDRESS": "127.0.0.1:6379", "RAY_AUTH_MODE": "disabled"}
    runs = [subprocess.Popen([sys.executable, "script.py"], env=env) for _ in range(2)]
    assert [run.wait(200) for run in runs] == [0, 0]
    for listener in held:
        with listener, pytest.raises(BlockingIOError):
            listener.accept()


def knock(address, seconds="2", **env):
    """A stranger keeps trying for all of its `seconds`."""
    client = f"from ray._raylet import GcsClient; print(len(GcsClient(address={address!r}).get_all_node_info()))"
    env = os.environ | env
    env |= {"RAY_py_gcs_connect_timeout_s": seconds, "RAY_gcs_server_request_timeout_seconds": seconds}
    return subprocess.run([sys.executable, "-c", client], env=env, capture_output=True, text=True, timeout=120)


def nodes_for_the_token_alone(address, token, *strangers):
    with ThreadPoolExecutor() as threads:
        refusals = threads.map(lambda env: knock(address, **env), strangers)
        admitted = knock(address, "60", RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=token)
        assert all(refused.returncode != 0 and "uthentic" in refused.stderr for refused in refusals)
    return int(admitted.stdout)


def test_ray_needs_the_runs_token_and_sockets_are_private(tmp_path):
    class Insider(Echo):
        def __call__(self, inputs):
            return [(sys.modules["ray"].get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN_PATH"])]

    with rh.Session("run") as s:
        address, token_path = s.start(rh.Service("insider", model=Insider, cores=0)).call(None)
        token = Path(token_path).read_text()
        assert stat.S_IMODE(Path(token_path).parent.stat().st_mode) == 0o700
        assert nodes_for_the_token_alone(address, token, {"RAY_AUTH_MODE": "disabled"}, GUESS) == 1
        commands = of_the_living(psutil.Process().children(recursive=True), "cmdline")
        assert commands and not any(token in " ".join(command) for command in commands)
    assert not any(token.encode() in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def listening():
    """Where the processes that this one has started do."""
    found = set()
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            for link in process.net_connections("tcp"):
                if link.status == psutil.CONN_LISTEN:
                    found.add((link.laddr.ip.removeprefix("::ffff:"), link.laddr.port))
    return found


def first_words(address, request=b"", tls=None):
    with (
        suppress(ssl.SSLError, ConnectionError),  # also of a worker that has ended meanwhile
        socket.create_connection(address, timeout=60) as plain,
        tls.wrap_socket(plain) if tls else plain as link,
    ):
        link.sendall(request)
        return link.recv(12)
    return b""


def test_every_port_of_a_dask_pool_needs_its_certificate():
    def as_insider(addresses):
        tls = sys.modules["distributed"].get_worker().security.get_connection_args("worker")["ssl_context"]
        return [first_words(address, tls=tls) for address in addresses]

    stranger = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    stranger.check_hostname, stranger.verify_mode = False, ssl.CERT_NONE
    with rh.Session("run") as s:
        others = listening()
        s.start(rh.Service("pool", runtime="dask"))
        s.submit(rh.Task(function=os.getpid, runtime="pool")).result()
        addresses = list(listening() - others)
        assert [host for host, _ in addresses] == ["127.0.0.1"] * 2  # the scheduler and the worker
        assert all(s.submit(rh.Task(function=as_insider, runtime="pool"), addresses).result())
        for address in addresses:
            assert first_words(address, tls=stranger) == b""
            assert not first_words(address, b"GET / HTTP/1.0\r\n\r\n").startswith(b"HTTP")
    assert not any(b"PRIVATE KEY" in path.read_bytes() for path in Path("run").rglob("*") if path.is_file())


def test_a_ray_pool_needs_the_runs_token_whatever_its_env_says_and_has_no_dashboard():
    def inside():
        return sys.modules["ray"].get_runtime_context().gcs_address, os.environ["RAY_AUTH_TOKEN_PATH"]

    others = listening()
    with rh.Session("run") as s:
        s.start(rh.Service("pool", runtime="ray", env={"RAY_AUTH_MODE": "disabled", "RAY_AUTH_TOKEN": "guess"}))
        address, token_path = s.submit(rh.Task(function=inside, runtime="pool")).result()
        token = Path(token_path).read_text()
        assert nodes_for_the_token_alone(address, token, GUESS) == 2
        ports = listening() - others
        assert {host for host, _ in ports} == {"127.0.0.1"}
        answers = [first_words(port, b"GET / HTTP/1.1\r\nHost: pool\r\n\r\n") for port in ports]
        # All speak gRPC but the store, and each raylet's agent for runtime environments.
        assert [answer for answer in answers if answer.startswith(b"HTTP")] == [b"HTTP/1.1 401"] * 3
