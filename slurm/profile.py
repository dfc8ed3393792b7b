"""Site profiles. The format is in docs/sites.md."""

import os
from functools import partial
from pathlib import Path

from msgspec import Struct

from rhapsody.errors import SpecError
from rhapsody.messages.allocation import Site
from rhapsody.messages.power import Rating
from rhapsody.slurm.options import Option, parse_option
from rhapsody.slurm.tables import Table, did_you_mean, flag, listed, read_table, text, whole
from rhapsody.specs.units import parse_duration, parse_watts

VERSION = 1
SITES = Path(__file__).parent / "sites"
MAX_MINUTES = 365 * 24 * 60

_KEYS = (
    *("version", "untested", "account", "partition", "qos", "requires", "options", "setup", "limits"),
    *("cores", "gpus", "binding", "mpi", "step_options", "local_disk", "max_steps", "poll_seconds"),
    *Rating.__struct_fields__,
)
_QUEUE = ("account", "partition", "qos")
_MPI_FAMILIES = ("mpich", "openmpi", "cray_shasta")


class Limit(Struct, frozen=True):
    """One size of job that a site takes. An empty partition or QOS stands for any."""

    partition: str
    qos: str
    min_nodes: int
    max_nodes: int | None
    minutes: int
    chain: bool


class Profile(Struct, frozen=True):
    site: Site
    path: Path
    untested: bool
    requires: tuple[str, ...]
    options: tuple[Option, ...]
    """For sbatch. The account, the partition and the QOS are among them."""
    setup: tuple[str, ...]
    limits: tuple[Limit, ...]
    cores: int
    """A node's usable cores, or 0 if that is not known."""
    gpus: int
    binding: tuple[range, ...]
    """For each GPU, the CPUs that are nearest to it."""


def site_names() -> list[str]:
    return sorted(path.stem for path in SITES.glob("*.toml"))


def load_profile(site: str) -> Profile:
    """`site` is the name of a built-in profile, or the path of a file. Raises `SpecError`."""
    path = _find(site)
    table = read_table(path)
    if "version" not in table.values:
        raise table.error(None, f"the format's version is missing. Start the file with `version = {VERSION}`")
    if (version := table.get("version", whole(1), 0)) != VERSION:
        raise table.error("version", f"this Rhapsody reads version {VERSION}, not {version}. Upgrade it")
    table.allow(_KEYS)
    mpi = table.table("mpi")
    mpi.allow(_MPI_FAMILIES)
    gpus, binding = table.get("gpus", whole(0), 0), table.get("binding", listed(_cpus), ())
    if binding and len(binding) != gpus:
        raise table.error(
            "binding", f"give one range of CPUs for each GPU: gpus is {gpus}, and this has {len(binding)}"
        )
    queue = [table.get(name, partial(_named_option, name), None) for name in _QUEUE]
    return Profile(
        Site(
            name=path.stem,
            mpi={family: mpi.get(family, text, "") for family in mpi.values},
            step_options=tuple(map(str, table.get("step_options", listed(_option), ()))),
            local_disk=table.get("local_disk", _folder, ""),
            max_steps=table.get("max_steps", whole(1), None),
            poll_seconds=table.get("poll_seconds", _seconds, Site().poll_seconds),
            rating=Rating(*(table.get(name, parse_watts, None) for name in Rating.__struct_fields__)),
        ),
        path=path,
        untested=table.get("untested", flag, False),
        requires=table.get("requires", listed(_required), ()),
        options=(*filter(None, queue), *table.get("options", listed(_option), ())),
        setup=table.get("setup", listed(text), ()),
        limits=tuple(map(_limit, table.tables("limits"))),
        cores=table.get("cores", whole(1), 0),
        gpus=gpus,
        binding=binding,
    )


def parse_minutes(time: object) -> int:
    """A job's time limit. As in Slurm, a number alone is minutes, and seconds round up."""
    seconds = parse_duration(str(time), bare=60)
    if not 0 < seconds <= MAX_MINUTES * 60:
        raise ValueError(f"{str(time)!r:.80} is not a time limit. Give one from a minute to a year, such as '2h'")
    return max(1, -int(-round(seconds, 3) // 60))


def _find(site: str) -> Path:
    if site.lower() in (names := site_names()):
        return SITES / f"{site.lower()}.toml"
    path = Path(os.path.expanduser(site))
    if not (path.suffix or "/" in site or path.is_file()):
        raise SpecError(f"unknown site {site!r}. {did_you_mean(site, names, 'sites')} Or give the path of a profile.")
    return path


def _limit(row: Table) -> Limit:
    row.allow(("partition", "qos", "min_nodes", "max_nodes", "time", "chain"))
    if "time" not in row.values:
        raise row.error(None, 'a limit needs a time, such as `time = "24h"`')
    least = row.get("min_nodes", whole(1), 1)
    return Limit(
        row.get("partition", text, ""),
        row.get("qos", text, ""),
        least,
        row.get("max_nodes", whole(least), None),
        row.get("time", parse_minutes, 0),
        row.get("chain", flag, True),
    )


def _option(value: object) -> Option:
    return parse_option(text(value))


def _named_option(name: str, value: object) -> Option:
    return parse_option(f"--{name}={text(value)}")


def _required(value: object) -> str:
    if value not in _QUEUE:
        raise ValueError(f"a site can require 'account', 'partition' or 'qos', not {value!r:.80}")
    return str(value)


def _folder(value: object) -> str:
    if not (folder := text(value)).startswith(("/", "$")):
        raise ValueError(f"{folder!r:.80} is not an absolute path. Start it with / or with a variable")
    return folder


def _seconds(value: object) -> float:
    if not 1 <= (seconds := parse_duration(str(value))) <= 86400:
        raise ValueError(f"give from 1 s to a day, not {value!r:.80}")
    return seconds


def _cpus(value: object) -> range:
    first, dash, last = text(value).replace(" ", "").partition("-")
    last = last if dash else first
    if not (first.isdecimal() and last.isdecimal() and int(first) <= int(last)):
        raise ValueError(f"{value!r:.80} is not a range of CPUs, such as '8-15'")
    return range(int(first), int(last) + 1)
