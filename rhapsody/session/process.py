"""The controller's process, as the script holds it. The controller cannot start before all that this imports."""

import json
import os
import signal
import socket
import subprocess
import sys
from binascii import b2a_base64
from pathlib import Path

from rhapsody.errors import RhapsodyError, SpecError
from rhapsody.journal import RUN_LOG
from rhapsody.session.run_dir import script_name

_job_spans: dict[str | None, dict[str, str]] = {}
_begun_afresh: set[Path] = set()


def remember_job_span(start: int, end: int) -> None:
    """Later controllers get it as a newer Slurm would give it."""
    _job_spans[os.environ.get("SLURM_JOB_ID")] = {"SLURM_JOB_START_TIME": str(start), "SLURM_JOB_END_TIME": str(end)}


class ControllerProcess:
    def __init__(
        self,
        run_dir: Path,
        cores: int | None,
        gpus: int | None,
        memory: int | None,
        policies: tuple[bytes, ...],
        store_memory: int | None,
    ) -> None:
        if sys.platform != "linux":
            raise RhapsodyError("Rhapsody runs on Linux only")
        launch = {
            "run_dir": str(run_dir),
            "scratch": os.path.join(_scratch_base(), f"rhapsody-{os.urandom(5).hex()}"),
            "script": script_name(),
            "cores": cores,
            "gpus": gpus,
            "memory": memory,
            "policies": [b2a_base64(policy, newline=False).decode() for policy in policies],
            "store_memory": store_memory,
            "fresh": _is_fresh(run_dir),
        }
        self._log = run_dir / RUN_LOG
        try:
            log = self._log.open("ab")
        except OSError as error:
            raise SpecError(f"cannot use {run_dir} as the run directory: {error.strerror}") from None
        self._log_start = log.tell()
        self.socket, theirs = socket.socketpair()
        with log, theirs:
            self._keeper = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "rhapsody.controller",
                    json.dumps(launch, ensure_ascii=False).encode(),
                    str(theirs.fileno()),
                ],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env=child_environment(),
                start_new_session=True,  # Ctrl-C is the script's to handle
            )

    def wait(self) -> None:
        self._keeper.wait()

    def end(self) -> None:
        self._keeper.send_signal(signal.SIGUSR2)  # the keeper's END

    def log_tail(self) -> str:
        from rhapsody.journal import segments

        size = self._log.stat().st_size if self._log.exists() else 0
        lines = segments.last_lines(segments.tail(self._log, min(8192, max(0, size - self._log_start))))
        return lines and f"The end of {self._log}:\n{lines}"


def _is_fresh(run_dir: Path) -> bool:
    """Not for the second time: in a script's next session on the directory, or in a job that Slurm has requeued."""
    asked = os.environ.get("RHAPSODY_FRESH", "").strip().lower() not in ("", "0", "false", "no", "off")
    if not asked or run_dir in _begun_afresh:
        return False
    _begun_afresh.add(run_dir)
    return os.environ.get("SLURM_RESTART_COUNT", "0") in ("", "0")


def _scratch_base() -> str:
    """In memory, on no other node, and short enough for the paths of sockets."""
    if os.access("/dev/shm", os.W_OK):
        return "/dev/shm"
    from tempfile import gettempdir

    return gettempdir()


def child_environment() -> dict[str, str]:
    """The run's processes start in other folders than the script."""
    env = os.environ | _job_spans.get(os.environ.get("SLURM_JOB_ID"), {})
    if env.get("PYTHONPATH"):
        env["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, env["PYTHONPATH"].split(os.pathsep)))
    return env
