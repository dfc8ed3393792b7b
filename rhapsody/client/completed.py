"""The result of a command."""

from pathlib import Path

from rhapsody.journal import segments
from rhapsody.messages.values import Exited, Stored


class Completed:
    """A command that exited with 0. Its output stays on disk until it is asked for."""

    def __init__(self, exited: Exited, run_dir: str) -> None:
        self.returncode = exited.returncode
        self.workdir = Path(exited.workdir)
        self._exited = exited
        self._run_dir = run_dir

    @property
    def stdout(self) -> str:
        return self._read(self._exited.stdout)

    @property
    def stderr(self) -> str:
        return self._read(self._exited.stderr)

    def __repr__(self) -> str:
        return f"Completed(returncode={self.returncode}, workdir={str(self.workdir)!r})"

    def _read(self, where: Stored | str | None) -> str:
        data = Path(where).read_bytes() if isinstance(where, str) else segments.read(self._run_dir, where or b"")
        return data.decode(errors="replace")
