"""Which rank of a stalled attempt stopped first. In a collective, all the others then stop too."""

from collections import Counter

from rhapsody.core.leases import Lease
from rhapsody.messages.values import Failure
from rhapsody.messages.watch import Finding

_STATES = {
    "stopped": "was stopped by a signal",
    "computing": "was still computing",
    "blocked": "was asleep or blocked",
    "communicating": "was waiting for others",
}


def diagnose(findings: list[Finding], lease: Lease, seconds: float) -> Failure:
    stalled, grant = f"made no progress for {seconds:g} s", lease.grant
    ranks = sorted((finding for finding in findings if finding.pulse.rank >= 0), key=lambda found: found.pulse.rank)
    absent = sorted(set(range(len(grant))) - {finding.pulse.rank for finding in ranks})
    if absent and all(finding.state == "communicating" for finding in ranks):
        if not ranks:
            return Failure("hang", f"{stalled} on {lease.node}")
        who = f"rank {absent[0]} on {grant[absent[0]].node}"
        return Failure("hang", f"{stalled}: {who} had left, and others wait for it", _stack(ranks[0]))
    culprit = _culprit(ranks, seconds)
    if culprit is None:
        alike = f"no rank stands out, and rank {ranks[0].pulse.rank} on {ranks[0].node} {_STATES[ranks[0].state]}"
        return Failure("hang", f"{stalled}: {alike}", _stack(ranks[0]))
    pulse = culprit.pulse
    who = f"rank {pulse.rank} on {culprit.node}" if lease.template.shape.ranks else f"its process on {culprit.node}"
    last = f", after heartbeat {pulse.beats:,}{pulse.progress and f' ({pulse.progress})'}" if pulse.beats else ""
    return Failure("hang", f"{stalled}: {who} {_STATES[culprit.state]}{last}", _stack(culprit), node=culprit.node)


def _culprit(ranks: list[Finding], seconds: float) -> Finding | None:
    places = Counter((finding.state, finding.stack) for finding in ranks)

    def innocence(finding: Finding) -> tuple[object, ...]:
        pulse = finding.pulse
        return (
            finding.state != "stopped",
            pulse.quiet < seconds / 2,
            finding.state == "communicating",
            pulse.beats if all_beat else 0,
            places[finding.state, finding.stack],
            finding.state == "computing",  # MPI spins while it waits
        )

    all_beat = all(finding.pulse.beats for finding in ranks)
    first = min(ranks, key=innocence)
    return first if len(ranks) == 1 or innocence(first) < max(map(innocence, ranks)) else None


def _stack(finding: Finding) -> str:
    return finding.stack and f"The stack of rank {finding.pulse.rank} (most recent call last):\n{finding.stack}"
