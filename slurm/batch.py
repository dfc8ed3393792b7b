"""Batch scripts. The templates are in templates/."""

import os
import shlex
import sys
from pathlib import Path

import jinja2
from msgspec import Struct

from rhapsody.slurm.options import Option
from rhapsody.slurm.profile import SITES, Profile


class Batch(Struct, frozen=True):
    """A run of `file`, in one job or in a chain of them."""

    file: Path
    arguments: list[str]
    run_dir: Path
    fresh: bool
    max_jobs: int
    profile: Profile
    options: list[Option]


def render(batch: Batch) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["word"] = _word
    path = batch.profile.path
    return templates.get_template("job.sbatch.j2").render(
        options=batch.options,
        folder=Path.cwd(),
        setup=batch.profile.setup,
        site=path.stem if path.parent == SITES else path.absolute(),
        python=sys.executable,
        file=_not_an_option(batch.file),
        run_dir=batch.run_dir,
        arguments=batch.arguments,
        fresh=batch.fresh,
        max_jobs=batch.max_jobs,
    )


def _not_an_option(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _word(value: str | Path) -> str:
    """One word for bash, on one line, since sbatch reads the script by lines and refuses some line ends."""
    text = str(value)
    if text.isprintable():
        return shlex.quote(text)
    return "$'" + "".join(map(_escaped, text)) + "'"


def _escaped(character: str) -> str:
    if character in "\\'":
        return f"\\{character}"
    if character.isprintable():
        return character
    return "\\n" if character == "\n" else "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))
