"""`rhapsody simulate`."""

import gc
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from msgspec import json

from rhapsody import plugins
from rhapsody.errors import SpecError
from rhapsody.messages.power import Rating
from rhapsody.session.progress import clock
from rhapsody.simulate.prediction import Prediction, nodes_of, predict
from rhapsody.simulate.sources import read_workload
from rhapsody.simulate.workload import Workload
from rhapsody.slurm.profile import load_profile
from rhapsody.specs.units import count, format_joules, parse_size, parse_watts

Parsed = TypeVar("Parsed")
_MOST_NODES, _MOST_SIZES = 1_000_000, 100
_NEARLY = 1.1


def show_simulation(
    source: Path,
    node_counts: list[str],
    size: tuple[int | None, int | None, str | None],
    watts: str | None,
    ratings: list[str | None],
    as_json: bool,
) -> None:
    """`size` is a node's cores, GPUs and memory."""
    counts, (cores, gpus, memory) = _counts(node_counts), size
    memory_bytes = _parsed("--memory", parse_size, memory)
    names = (f"--{name.replace('_', '-')}" for name in Rating.__struct_fields__)
    given = Rating(*(_parsed(name, parse_watts, value) for name, value in zip(names, ratings, strict=True)))
    limit = _parsed("--watts", parse_watts, watts)
    profile = load_profile(site) if (site := os.environ.get("RHAPSODY_SITE")) else None
    workload = read_workload(source)
    gc.freeze()
    if recorded := workload.nodes:
        counts, cores = counts or [len(recorded)], cores or max(len(node.cores) for node in recorded)
        gpus = max(len(node.gpus) for node in recorded) if gpus is None else gpus
        memory_bytes = memory_bytes or max(node.memory for node in recorded)
    elif profile:
        cores, gpus = cores or profile.cores, profile.gpus if gpus is None else gpus
    if not counts or not cores:
        raise SpecError("give the allocation's size, as in --nodes 4 --cores 64. Only a run directory has its own")
    rating = _apply_budget(workload, limit, given, profile.site.rating if profile else Rating())
    results = [predict(workload, nodes_of(many, cores, gpus or 0, memory_bytes), rating) for many in counts]
    if all(result.refusal for result in results):
        raise SpecError(f"on {count(results[0].nodes, 'node')}: {results[0].refusal}")
    if as_json:
        print(json.format(json.encode(results if len(results) > 1 else results[0])).decode())
    else:
        sys.stdout.writelines(f"{line}\n" for line in _lines(results))


def _apply_budget(workload: Workload, limit: float | None, given: Rating, of_site: Rating) -> Rating:
    """The command line goes before the source, and that before the site."""
    stated = next((policy for policy in workload.policies if getattr(policy, "kind", "") == "power"), None)
    rating = given.over(getattr(stated, "rating", workload.idle)).over(of_site)
    rating.check(idle="--idle-gpu-watts", busy="--gpu-watts")
    if stated or limit is not None:
        if rating == Rating():
            raise SpecError(
                "a budget needs the watts of the nodes and their work. Give --node-watts, --core-watts and --gpu-watts,"
                " or simulate a run that was measured"
            )
        budget = stated if limit is None else plugins.load("policies", "power_budget")(limit)
        budget.rating = rating  # type: ignore[union-attr]
        workload.policies = [*(policy for policy in workload.policies if policy is not stated), budget]
    if rating != Rating() and not workload.is_measured:
        workload.notes.append("the energy is estimated from nameplate watts")
    return rating


def _parsed(option: str, parse: Callable[[str], Parsed], text: str | None) -> Parsed | None:
    try:
        return None if text is None else parse(text)
    except ValueError as error:
        raise SpecError(f"{option}: {error}") from None


def _counts(texts: list[str]) -> list[int]:
    counts: set[int] = set()
    for word in re.split(r"[\s,]+", " ".join(texts).strip(" ,")) if texts else ():
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", word)
        first, last = (int(match[1]), int(match[2] or match[1])) if match else (0, 0)
        if not 0 < first <= last <= _MOST_NODES:
            raise SpecError(
                f"--nodes: {word!r:.40} is not a count of nodes. Give 4, several as 2,4,8, or a range as 1-8"
            )
        counts.update(range(first, last + 1))
    if len(counts) > _MOST_SIZES:
        raise SpecError(f"--nodes: that is {len(counts):,} simulations, and the most is {_MOST_SIZES}")
    return sorted(counts)


def _lines(results: list[Prediction]) -> list[str]:
    ran = [result for result in results if not result.refusal]
    columns: dict[str, tuple[str, Callable[[float], str]]] = {
        "nodes": ("nodes", "{:,}".format),
        "tasks": ("tasks", "{:,}".format),
        "makespan": ("makespan", clock),
        "node_hours": ("node-hours", lambda hours: f"{hours:,.0f}" if hours >= 100 else f"{hours:.3g}"),
        "utilization": ("utilization", "{:.0%}".format),
        "gpu_utilization": ("of GPUs", "{:.0%}".format),
        "mean_wait": ("mean wait", clock),
        "mean_bounded_slowdown": ("mean bounded slowdown", "{:,.2f}".format),
        "joules": ("energy", format_joules),
        "over_budget": ("over budget", "{:.1%}".format),
    }
    known = {name: column for name, column in columns.items() if getattr(ran[0], name) is not None}
    rows = [[title for title, _ in known.values()]]
    rows += ([shown(getattr(result, name)) for name, (_, shown) in known.items()] for result in ran)
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    node = count(ran[0].cores, "core") + (f" and {count(ran[0].gpus, 'GPU')}" if ran[0].gpus else "")
    table = ("  ".join(map(str.rjust, row, widths)) for row in rows)
    return [f"Simulated, with {node} a node:", *table, *_advice(ran), *_remarks(results)]


def _advice(ran: list[Prediction]) -> list[str]:
    whole = [result for result in ran if result.tasks == max(other.tasks for other in ran)]
    if len(whole) < 2:
        return []
    best = min(result.makespan or 0.0 for result in whole)
    enough = next(result for result in whole if (result.makespan or 0.0) <= _NEARLY * best)
    return [
        f"Ask for {count(enough.nodes, 'node')}: the fewest that end within {_NEARLY - 1:.0%} of the shortest makespan."
    ]


def _remarks(results: list[Prediction]) -> list[str]:
    """Those that hold for every size are said once."""
    each = {
        result.nodes: [
            *(f"{many:,} left out: {why}" for why, many in result.left_out.items()),
            *filter(None, [*result.notes, result.refusal]),
        ]
        for result in results
    }
    common = [remark for remark in each[results[0].nodes] if all(remark in remarks for remarks in each.values())]
    rest = (
        f"on {count(nodes, 'node')}: {text}" for nodes, texts in each.items() for text in texts if text not in common
    )
    return [*common, *rest]
