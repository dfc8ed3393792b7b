"""The `rhapsody` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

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
Timeout = Annotated[float, typer.Option("--timeout", min=0, metavar="SECONDS", help="How long to wait for the run.")]


@contextmanager
def _bad_input_exits_2() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (RhapsodyError, OSError) as error:
        typer.echo(f"rhapsody: {error}", err=True)
        raise typer.Exit(2) from None


@contextmanager
def _silence_exits_75() -> Iterator[None]:
    from rhapsody.cli.asking import NoAnswer

    try:
        yield
    except NoAnswer as error:
        typer.echo(f"rhapsody: {error}", err=True)
        raise typer.Exit(75) from None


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
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A workflow file, or a script that opens a Session.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARG...]", help="The script's own.")] = None,
    run_dir: Annotated[Path | None, typer.Option(help="Where to keep the run. One that was used resumes.")] = None,
    cores: Annotated[int | None, typer.Option(min=1, help="Use this machine, with this many cores.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Replay nothing that has finished before.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Check the file and show its tasks, only.")] = False,
) -> None:
    """Run a workflow file or a script. Exit 0: all done; 1: a task failed; 2: bad input; 75: out of time."""
    from rhapsody.cli.run import run_file

    with _bad_input_exits_2():
        raise typer.Exit(run_file(file, arguments or [], run_dir, cores, fresh, dry_run))


@app.command()
def sbatch(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A workflow file, or a script that opens a Session.")],
    time: Annotated[str, typer.Option(metavar="T", help="Each job's limit, as 2h or 2:00:00. A number is minutes.")],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[-- ARG...]", help="The script's own.")] = None,
    site: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            envvar="RHAPSODY_SITE",
            help="generic, frontier, perlmutter, lumi, leonardo, isambard-ai, or the path of your own profile.",
        ),
    ] = "generic",
    nodes: Annotated[int, typer.Option(min=1, metavar="N", help="How many nodes.")] = 1,
    max_jobs: Annotated[
        int, typer.Option(min=1, max=10_000, metavar="K", help="Go on in a next job when time runs out, up to K jobs.")
    ] = 1,
    submit: Annotated[bool, typer.Option("--submit", help="Submit the script instead of printing it.")] = False,
    account: Annotated[str | None, typer.Option(metavar="NAME", envvar="SBATCH_ACCOUNT", help="Who pays.")] = None,
    partition: Annotated[str | None, typer.Option(metavar="NAME", help="In place of the profile's.")] = None,
    qos: Annotated[str | None, typer.Option(metavar="NAME", help="In place of the profile's.")] = None,
    option: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="One more #SBATCH line, as --option=--mail-type=END.")
    ] = None,
    run_dir: Annotated[Path | None, typer.Option(help="Where to keep the run. One that was used resumes.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Replay nothing from before the first job.")] = False,
) -> None:
    """Print a batch script that runs a workflow file or a script, or submit it."""
    from rhapsody.cli.sbatch import write_job

    with _bad_input_exits_2():
        write_job(
            file,
            arguments or [],
            site=site,
            nodes=nodes,
            limit=time,
            max_jobs=max_jobs,
            queue={"account": account, "partition": partition, "qos": qos},
            options=option or [],
            run_dir=run_dir,
            fresh=fresh,
            submits=submit,
        )


@app.command()
def doctor(
    # Typer would look at a Path, and hang with its file system.
    run_dir: Annotated[str | None, typer.Option(metavar="PATH", help="Where your runs will be kept.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Try what a run needs, in this allocation or on this machine. Exit 1 if something fails."""
    from rhapsody.cli.doctor import run_doctor

    with _bad_input_exits_2():
        raise typer.Exit(run_doctor(run_dir, as_json))


@app.command()
def simulate(
    source: Annotated[
        Path, typer.Argument(metavar="SOURCE", help="A run directory, a workflow file, WfFormat (.json) or SWF (.swf).")
    ],
    nodes: Annotated[list[str] | None, typer.Option(metavar="N", help="How many. 2,4,8 or 1-8 gives a table.")] = None,
    cores: Annotated[int | None, typer.Option(min=1, max=100_000, metavar="C", help="Of each node.")] = None,
    gpus: Annotated[int | None, typer.Option(min=0, max=1000, metavar="G", help="Of each node.")] = None,
    memory: Annotated[str | None, typer.Option(metavar="SIZE", help="Of each node. Without it, enough.")] = None,
    watts: Annotated[str | None, typer.Option(metavar="W", help="A power budget, as 40000 or 40kW.")] = None,
    node_watts: Annotated[str | None, typer.Option(metavar="W", help="Of an idle node, without GPUs.")] = None,
    core_watts: Annotated[str | None, typer.Option(metavar="W", help="What a core at work adds.")] = None,
    gpu_watts: Annotated[str | None, typer.Option(metavar="W", help="Of a GPU at work.")] = None,
    idle_gpu_watts: Annotated[str | None, typer.Option(metavar="W", help="Of an idle GPU.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Predict a run on another allocation, with the real scheduler on a virtual clock."""
    from rhapsody.cli.simulate import show_simulation

    with _bad_input_exits_2():
        ratings = [node_watts, core_watts, gpu_watts, idle_gpu_watts]
        show_simulation(source, nodes or [], (cores, gpus, memory), watts, ratings, as_json)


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


@app.command()
def why(
    run_dir: RunDir,
    task: Annotated[str, typer.Argument(metavar="TASK", help="A task's id, or the name of tasks or a service.")],
    timeout: Timeout = 30,
) -> None:
    """Say what a task waits for, or how it ended."""
    from rhapsody.cli.why import show_why

    with _bad_input_exits_2(), _silence_exits_75():
        show_why(run_dir, task, timeout)


@app.command()
def cancel(
    run_dir: RunDir,
    tasks: Annotated[list[str] | None, typer.Argument(metavar="[TASK...]", help="Ids, or names of tasks.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every task that has not ended.")] = False,
    queued: Annotated[bool, typer.Option("--queued", help="Spare the tasks that have started.")] = False,
    timeout: Timeout = 30,
) -> None:
    """Cancel tasks of a live run, running ones included."""
    from rhapsody.cli.cancel import cancel_tasks

    with _bad_input_exits_2(), _silence_exits_75():
        cancel_tasks(run_dir, tasks or [], everything, queued, timeout)


@app.command()
def serve(
    run_dir: RunDir,
    file: Annotated[
        Path | None, typer.Argument(metavar="FILE", help="A workflow file with templates, services or first tasks.")
    ] = None,
    idle: Annotated[
        str | None, typer.Option(metavar="T", help="End after so long without work. Default: 30 min.")
    ] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65535, help="Default: any free one.")] = None,
    cores: Annotated[int | None, typer.Option(min=1, help="Use this machine, with this many cores.")] = None,
    fresh: Annotated[bool, typer.Option("--fresh", help="Forget the tasks of earlier runs.")] = False,
) -> None:
    """Start a run that takes its work over REST. Its address and tokens are in DIR/api.json."""
    from rhapsody.cli.serve import serve_directory

    with _bad_input_exits_2():
        raise typer.Exit(serve_directory(run_dir, file, cores, fresh, idle, port))


@app.command()
def mcp(
    run_dir: RunDir,
    role: Annotated[
        Literal["full", "agent", "read"], typer.Option(help="agent: only the run's templates. read: no changes.")
    ] = "full",
) -> None:
    """Give a model tools for a run that serves, over standard input and output. It follows the run from job to job."""
    from rhapsody.api.mcp import serve_tools

    serve_tools(run_dir.expanduser().absolute(), role)


@app.command()
def report(
    run_dir: RunDir,
    form: Annotated[
        str | None,
        typer.Option(
            "--format", metavar="FORMAT", help="html, csv, json or perfetto. Default: FILE's ending, or html."
        ),
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Default: DIR/report.html, or for the others - (stdout)."),
    ] = None,
) -> None:
    """Write the dashboard's view as one file, with where the idle core-hours went, or export the tasks."""
    from rhapsody.cli.report import write_report

    with _bad_input_exits_2():
        write_report(run_dir, form, output)
