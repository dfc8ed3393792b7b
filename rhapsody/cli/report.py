"""`rhapsody report`."""

import sys
from pathlib import Path
from typing import TextIO

from rhapsody.api import exports
from rhapsody.api.report import as_html
from rhapsody.api.view.reader import Reader
from rhapsody.errors import SpecError
from rhapsody.journal.log import journal_path


def _write_html(reader: Reader, file: TextIO) -> None:
    file.write(as_html(reader))


_WRITERS = {
    "html": _write_html,
    "csv": exports.write_csv,
    "json": exports.write_json,
    "perfetto": exports.write_perfetto,
}


def write_report(run_dir: Path, form: str | None, output: Path | None) -> None:
    form = form or (output.suffix[1:] if output and output.suffix in (".csv", ".json") else "html")
    if form not in _WRITERS:
        raise SpecError(f"--format takes {', '.join(_WRITERS)}, not {form!r:.80}")
    (reader := Reader(run_dir)).read_all()
    output = output or (run_dir / "report.html" if form == "html" else Path("-"))
    if output.exists() and output.samefile(journal_path(run_dir)):
        raise SpecError(f"{output} is the run's journal. Give another --output")
    is_stdout = output == Path("-")
    with open(
        sys.stdout.fileno() if is_stdout else output, "w", encoding="utf-8", newline="", closefd=not is_stdout
    ) as file:
        _WRITERS[form](reader, file)
    if not is_stdout:
        print(output)
