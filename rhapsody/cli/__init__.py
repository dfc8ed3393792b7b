"""The `rhapsody` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from rhapsody.errors import RhapsodyError

app = typer.Typer(
    help="Run and watch campaigns of simulations, model services and small tasks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

RunDir = Annotated[Path, typer.Argument(metavar="DIR", help="The run directory.")]


@contextmanager
def _bad_input_exits_2() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (RhapsodyError, OSError) as error:
        typer.echo(f"rhapsody: {error}", err=True)
        raise typer.Exit(2) from None


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        typer.echo(f"rhapsody {version('rhapsody-hpc')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    pass


@app.command()
def run(
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", help="A Python script that opens a Session.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARG...]", help="The script's own.")] = None,
    run_dir: Annotated[Path | None, typer.Option(help="Where to keep the run.")] = None,
    cores: Annotated[int | None, typer.Option(min=1, help="Use this machine, with this many cores.")] = None,
) -> None:
    """Run a script. Exit 0: all done; 1: a task failed; 2: bad input."""
    from rhapsody.cli.run import run_script

    raise typer.Exit(run_script(script, arguments or [], run_dir, cores))


@app.command()
def status(run_dir: RunDir, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """Show the tasks and services of a run, live or finished."""
    from rhapsody.cli.status import show_status

    with _bad_input_exits_2():
        show_status(run_dir, as_json)


@app.command()
def logs(
    run_dir: RunDir,
    task: Annotated[str, typer.Argument(metavar="TASK", help="A task's id, or the name of tasks or a service.")],
) -> None:
    """Show what a task or service has printed so far."""
    from rhapsody.cli.logs import show_logs

    with _bad_input_exits_2():
        show_logs(run_dir, task)
