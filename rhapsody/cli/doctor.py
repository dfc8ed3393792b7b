"""`rhapsody doctor`."""

import json
import os
import textwrap
import time
from contextlib import closing
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from rhapsody.doctor.findings import Finding
from rhapsody.doctor.job import is_spare_copy
from rhapsody.doctor.patience import allowed_seconds
from rhapsody.doctor.warden import watch
from rhapsody.errors import SpecError
from rhapsody.specs.units import count

_MARKS = {"ok": "ok", "warning": "warn", "failed": "FAIL", "skipped": "skip"}
_INDENT = " " * 21
_WIDTH = 120


def run_doctor(run_dir: str | None, as_json: bool) -> int:
    if is_spare_copy():
        return 0
    began = time.monotonic()
    try:
        folder = Path.cwd() / os.path.expanduser(run_dir or os.environ.get("RHAPSODY_RUN_DIR") or "rhapsody-runs")
    except FileNotFoundError:
        raise SpecError("the current folder has been removed. Change to another") from None
    findings = []
    with closing(watch(folder, allowed_seconds())) as found:
        for finding in found:
            findings.append(finding)
            if not as_json:
                print(render(finding), flush=True)
    seconds = time.monotonic() - began
    print(json.dumps(_as_data(findings, seconds), indent=2) if as_json else f"\n{_verdict(findings)} ({seconds:.0f} s)")
    return int(bool(_checks(findings, "failed")))


def render(finding: Finding) -> str:
    """A fix stays on one line, so that a command in it can be copied."""
    head = f"{_MARKS[finding.status]:6}{finding.check:15}"
    lines = textwrap.wrap(
        finding.summary,
        _WIDTH,
        initial_indent=head,
        subsequent_indent=_INDENT,
        break_long_words=False,
        break_on_hyphens=False,
    )
    lines += [f"{_INDENT}  {line}" for line in finding.detail.splitlines()]
    if finding.fix:
        lines.append(f"{_INDENT}fix: {finding.fix}")
    return "\n".join(lines)


def _checks(findings: list[Finding], status: str) -> list[str]:
    return list(dict.fromkeys(finding.check for finding in findings if finding.status == status))


def _verdict(findings: list[Finding]) -> str:
    if failed := _checks(findings, "failed"):
        return f"{count(len(failed), 'check')} failed: {', '.join(failed)}"
    warnings = sum(finding.status == "warning" for finding in findings)
    return f"Ready to run, with {count(warnings, 'warning')}" if warnings else "Ready to run"


def _as_data(findings: list[Finding], seconds: float) -> dict[str, Any]:
    checks = [asdict(finding) for finding in findings]
    discovered: dict[str, Any] = {"job": None, "site": None, "nodes": [], "mpi": None}
    for check in checks:
        discovered |= check.pop("discovered")
    return {"ok": not _checks(findings, "failed"), "seconds": round(seconds, 1), **discovered, "checks": checks}
