"""Race Rhapsody against its peers, and say whether it meets its speed targets.

    python benchmarks/race.py                       everything (`make race` also builds the environments)
    python benchmarks/race.py noop rhapsody pool    only these races and entrants

A heat is one entrant in one race. Heats run one after another, each in a fresh process, on 2 workers or
replicas. After a warm-up, the figure is the median of 5 rounds of about a second. No input is used twice,
and every result is checked.

    noop     Submit a second's worth of no-op functions, one future each, then collect the results.
    calls    256 coroutines each call a trivial batched model and await the answer, over and over.
    latency  Call that model one call at a time. A round's figure is its median call.

Rhapsody runs with its defaults, journal included. Each peer runs with the fastest settings that we found,
which its file in entrants/ shows. Dask and rhapsody-py get a whole round in one call, as that suits them.
In the table, "our speed" is how many times as fast as that peer Rhapsody was.

Exit status: 0 if every heat finished, even with a target missed; 1 if an entrant is missing or failed;
2 for bad arguments, or if Ray would start with a network in reach.
"""

import argparse
import socket
import sys
from pathlib import Path

import lineup
import report
from launch import run_heat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(lineup.NAMES))
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results, with every round")
    args = parser.parse_args()
    try:
        heats = lineup.select(args.names)
    except ValueError as error:
        parser.error(str(error))
    if args.json and not args.json.parent.is_dir():
        parser.error(f"--json: there is no folder {args.json.parent}")
    interfaces = [name for _, name in socket.if_nameindex() if name != "lo"]
    if interfaces and any(heat.starts_ray for heat in heats):
        parser.error(
            "Ray probes cloud metadata addresses, so it may start only where loopback is the only network "
            f"interface, and this machine has {', '.join(interfaces)}. Use `make race`, or put "
            "`tests/bin/offline` before this command."
        )

    results = []
    for number, heat in enumerate(heats, 1):
        print(f"[{number}/{len(heats)}] {heat.race.name}: {heat.entrant.name}", file=sys.stderr)
        results.append(run_heat(heat))
    print(report.as_text(results))
    if args.json:
        args.json.write_text(report.as_json(results))
    return 1 if any(result.problem for result in results) else 0


if __name__ == "__main__":
    sys.exit(main())
