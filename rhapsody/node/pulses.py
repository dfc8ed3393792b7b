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
from typing import NamedTuple

import psutil

from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.watch import Examine, Examined, Finding, Pulse, Pulses, State
from rhapsody.node import family, linux
from rhapsody.wire import flags, pulses

_STACK_SECONDS = 1.0
_STILL_WAITING_SECONDS = 0.3
_ESCAPE = re.compile(r"\\(x[89a-f][0-9a-f]|u(?!0000)[0-9a-f]{4}|U000[1-9a-f][0-9a-f]{4})")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


class _Rank(NamedTuple):
    name: str
    pulse: Pulse
    pid: int
    speaker: int
    is_waiting: bool


class PulseReader:
    def __init__(self, place: Place, tell: Callable[[Message], None]) -> None:
        self._place, self._tell = place, tell
        self._folder = Path(place.scratch, flags.PULSES)
        self._folder.mkdir()

    async def report(self) -> None:
        had_any = False
        while True:
            await asyncio.sleep(self._place.pulse_seconds)
            found = [rank.pulse for rank in self._read("*")]
            if found or had_any:
                self._tell(Pulses(self._place.node, found))
            had_any = bool(found)

    async def examine(self, order: Examine) -> None:
        ranks = list(self._read(f"{order.task}.{order.attempt}.*"))
        findings = [Finding(rank.pulse, self._place.node, _state(rank), "") for rank in ranks]
        asked = {}
        # Only now, since a rank that is woken may let the others go on.
        for finding, rank in zip(findings, ranks, strict=True):
            if rank.speaker in [process.pid for process in _processes(rank.pid)]:
                with suppress(OSError):
                    linux.signal_main_thread(rank.speaker, pulses.STACK_SIGNAL)
                    os.kill(rank.speaker, signal.SIGCONT)
                    asked[self._folder / (rank.name + pulses.STACK)] = finding
        for stack, text in (await asyncio.to_thread(_await_stacks, list(asked))).items():
            asked[stack].stack = text
        self._tell(Examined(self._place.node, order.task, order.attempt, findings))

    def _read(self, pattern: str) -> Iterator[_Rank]:
        with suppress(FileNotFoundError):  # the keeper is clearing up
            for path in list(self._folder.glob(pattern)):
                with suppress(FileNotFoundError):
                    if path.suffix == pulses.STACK or len(data := path.read_bytes()) < pulses.SIZE:
                        continue
                    if psutil.pid_exists((rank := _parsed(path.name, data)).pid):
                        yield rank
                    else:
                        pulses.withdraw(self._place.scratch, path.name)


def _parsed(name: str, data: bytes) -> _Rank:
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
    (speaker,) = pulses.SPEAKER.unpack_from(data, pulses.SPEAKER_AT)
    return _Rank(name, pulse, pid, speaker, now - seen_waiting < _STILL_WAITING_SECONDS)


def _processes(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        return [psutil.Process(pid), *family.descendants(pid)]
    return []


def _state(rank: _Rank) -> State:
    states: set[str] = set()
    for process in _processes(rank.pid):
        with suppress(psutil.Error):
            states.add(process.status())
    if states & {psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP}:
        return "stopped"
    return "communicating" if rank.is_waiting else "computing" if psutil.STATUS_RUNNING in states else "blocked"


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
        return _ESCAPE.sub(lambda found: chr(int(found[1][1:], 16)), path.read_text("ascii", "replace"))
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
