"""The agent's side of the watchdog: it reads its node's pulses, and looks at the ranks of a stalled attempt."""

import asyncio
import linecache
import os
import re
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import psutil

from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.watch import Examine, Examined, Finding, Pulse, Pulses
from rhapsody.node import family, linux
from rhapsody.wire import flags, pulses

_STACK_SECONDS = 1.0
_STILL_WAITING_SECONDS = 0.3
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class PulseReader:
    def __init__(self, place: Place, tell: Callable[[Message], None]) -> None:
        self._place, self._tell = place, tell
        self._folder = Path(place.scratch, flags.PULSES)
        self._folder.mkdir()

    async def report(self) -> None:
        had_any = False
        while True:
            await asyncio.sleep(self._place.pulse_seconds)
            found = [pulse for pulse, *_ in self._read("*")]
            if found or had_any:
                self._tell(Pulses(self._place.node, found))
            had_any = bool(found)

    async def examine(self, order: Examine) -> None:
        ranks = list(self._read(f"{order.task}.{order.attempt}.*"))
        findings, asked = [], {}
        for pulse, pid, is_waiting, _ in ranks:
            findings.append(Finding(pulse, self._place.node, "blocked", ""))
            states = _states(pid)
            if psutil.STATUS_STOPPED in states or psutil.STATUS_TRACING_STOP in states:
                findings[-1].state = "stopped"
            elif is_waiting or psutil.STATUS_RUNNING in states:
                findings[-1].state = "communicating" if is_waiting else "computing"
        # Only now, since a rank that is woken may let the others go on.
        for finding, (_, pid, _, path) in zip(findings, ranks, strict=True):
            if (stack := path.with_name(path.name + pulses.STACK)).exists():
                with suppress(OSError):
                    linux.signal_main_thread(pid, pulses.STACK_SIGNAL)
                    os.kill(pid, signal.SIGCONT)
                    asked[stack] = finding
        for stack, text in (await asyncio.to_thread(_await_stacks, list(asked))).items():
            asked[stack].stack = text
        self._tell(Examined(self._place.node, order.task, order.attempt, findings))

    def _read(self, pattern: str) -> Iterator[tuple[Pulse, int, bool, Path]]:
        """Also each one's process, whether that waits for its peers, and its file."""
        with suppress(FileNotFoundError):  # the keeper is clearing up
            for path in list(self._folder.glob(pattern)):
                with suppress(FileNotFoundError):
                    if path.suffix == pulses.STACK or len(data := path.read_bytes()) < pulses.SIZE:
                        continue
                    pulse, pid, is_waiting = _parsed(path.name, data)
                    if psutil.pid_exists(pid):
                        yield pulse, pid, is_waiting, path
                    else:
                        path.unlink()
                        os.unlink(f"{path}{pulses.STACK}")


def _parsed(name: str, data: bytes) -> tuple[Pulse, int, bool]:
    now, (task, attempt, rank) = time.monotonic(), map(int, name.split("."))
    pid, began = pulses.START.unpack_from(data)
    first, last, waited_by_last = pulses.SIGNS.unpack_from(data, pulses.SIGNS_AT)
    beats, units, beat_at, waited_by_beat, text = pulses.BEATS.unpack_from(data, pulses.BEATS_AT)
    waited, seen_waiting = pulses.WAITS.unpack_from(data, pulses.WAITS_AT)
    pulse = Pulse(task, attempt, rank, now - (last or began), first - began if first else None)
    if beats:
        pulse.beats, pulse.units, pulse.progress = beats, units, text.rstrip(b"\0").decode(errors="ignore")
        pulse.beat_at, pulse.busy = beat_at - began, beat_at - began - waited_by_beat
        # A long wait, sampled, seems to have some work in it. So one that still goes on counts in full.
        pulse.busy_and_quiet = 0.0 if now - seen_waiting < 1 else pulse.quiet - (waited - waited_by_last)
    return pulse, pid, now - seen_waiting < _STILL_WAITING_SECONDS


def _states(pid: int) -> set[str]:
    states: set[str] = set()
    with suppress(psutil.Error):
        for process in (psutil.Process(pid), *family.descendants(pid)):
            with suppress(psutil.Error):
                states.add(process.status())
    return states


def _await_stacks(paths: list[Path]) -> dict[Path, str]:
    """A process that is stuck in the kernel writes none."""
    deadline, texts = time.monotonic() + _STACK_SECONDS, dict.fromkeys(paths, "")
    while paths and time.monotonic() < deadline:
        time.sleep(0.05)
        before, texts = texts, {path: _text(path) for path in paths}
        if texts == before and all(texts.values()):
            break
    return {path: _as_traceback(text) for path, text in texts.items()}


def _text(path: Path) -> str:
    with suppress(FileNotFoundError):
        return path.read_text("unicode_escape")
    return ""


def _as_traceback(dump: str) -> str:
    """From the task's function on."""
    lines: list[str] = []
    for file, line, function in _FRAME.findall(dump):
        if function == "_perform" and file.endswith("execute.py") and lines:
            break
        source = linecache.getline(file, int(line)).strip()
        lines.append(f'  File "{file}", line {line}, in {function}' + (source and f"\n    {source}"))
    return "\n".join(reversed(lines)).encode(errors="backslashreplace").decode()
