"""What a job asks Slurm for: the user's wishes on top of the site's profile, checked against its limits."""

from collections.abc import Iterable

from rhapsody.errors import SpecError
from rhapsody.slurm.options import Option
from rhapsody.slurm.profile import Limit, Profile
from rhapsody.specs.units import count

_GPUS = {"gres", "gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task"}
_RIVALS = (_GPUS, {"mem", "mem-per-cpu", "mem-per-gpu"}, {"exclusive", "oversubscribe"})
"""Slurm takes only one of each set."""


def job_options(profile: Profile, name: str, nodes: int, minutes: int, wishes: list[Option], jobs: int) -> list[Option]:
    usual = [
        Option("job-name", "".join(letter if letter.isprintable() else "_" for letter in name)),
        Option("nodes", str(nodes)),
        Option("time", format_minutes(minutes)),
        *([Option("gpus-per-node", str(profile.gpus))] if profile.gpus else []),
        *([Option("no-kill"), Option("open-mode", "append")] if nodes > 1 else []),
    ]
    options = _overlay(_overlay(usual, profile.options), wishes)
    chosen = {option.name: option.value or "" for option in options}
    for required in profile.requires:
        if not chosen.get(required):
            raise SpecError(f"a job on {profile.site.name} must name its {required}. Add --{required} NAME")
    _check_limits(profile, chosen.get("partition", ""), chosen.get("qos", ""), nodes, minutes, jobs)
    return options


def format_minutes(minutes: int) -> str:
    days, hours = divmod(minutes // 60, 24)
    return f"{f'{days}-' if days else ''}{hours:02}:{minutes % 60:02}:00"


def _overlay(under: list[Option], over: Iterable[Option]) -> list[Option]:
    latest = {option.name: option for option in over}
    # --gres also asks for other things than GPUs, such as a local disk.
    rivalling = {name for name, option in latest.items() if name != "gres" or "gpu" in (option.value or "")}
    displaced = set(latest).union(*(rivals for rivals in _RIVALS if rivals & rivalling))
    kept = [latest.pop(o.name, o) for o in under if o.name in latest or o.name not in displaced]
    return [*kept, *latest.values()]


def _check_limits(profile: Profile, partition: str, qos: str, nodes: int, minutes: int, jobs: int) -> None:
    """A partition or QOS that the profile does not know is left to Slurm."""
    limits = [limit for limit in profile.limits if limit.partition in ("", partition) and limit.qos in ("", qos)]
    for queue in dict.fromkeys((limit.partition, limit.qos) for limit in limits):
        sizes = [limit for limit in limits if (limit.partition, limit.qos) == queue]
        words = [f"{kind} {name}" for kind, name in zip(("partition", "QOS"), queue, strict=True) if name]
        where = profile.site.name + (f" ({', '.join(words)})" if words else "")
        fitting = [limit for limit in sizes if limit.min_nodes <= nodes <= (limit.max_nodes or nodes)]
        if not fitting:
            raise SpecError(
                f"{where} takes jobs of {' or '.join(map(_sizes, sizes))} nodes, not of {nodes}. "
                "Change --nodes, --partition or --qos"
            )
        limit = max(fitting, key=lambda limit: limit.minutes)
        if minutes > limit.minutes:
            most = format_minutes(limit.minutes)
            chain = f" --max-jobs {-(-minutes * jobs // limit.minutes)}" if limit.chain else ""
            raise SpecError(
                f"{where} gives a job of {count(nodes, 'node')} at most {most}, not {format_minutes(minutes)}. "
                f"Use --time {most}{chain}"
            )
        if jobs > 1 and not limit.chain:
            raise SpecError(f"{where} allows no chain of jobs. Leave out --max-jobs, or change --partition or --qos")


def _sizes(limit: Limit) -> str:
    return f"{limit.min_nodes} to {limit.max_nodes}" if limit.max_nodes else f"{limit.min_nodes} or more"
