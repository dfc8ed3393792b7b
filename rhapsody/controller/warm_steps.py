"""An idle gang keeps its Slurm step, so under a site's cap one must sometimes end before a launch."""

from collections.abc import Hashable

from msgspec.structs import replace

from rhapsody.core.steps import Steps
from rhapsody.messages.tasks import Run
from rhapsody.node.agent import flavour_of


class WarmSteps:
    """Follows the agents' reuse of gangs without asking them. It may count a gang that has died, but misses none."""

    def __init__(self, steps: Steps, most: int) -> None:
        self._steps, self._most = steps, most
        self._busy: dict[int, tuple[Hashable, Run]] = {}
        self._idle: list[tuple[Hashable, Run]] = []

    def make_room(self, run: Run) -> Run | None:
        """The last work of an idle gang that must end first, if there is one."""
        if run.lease not in self._steps.holders or run.lease in self._busy:
            return None
        ended = [self._busy.pop(lease) for lease in list(self._busy) if lease not in self._steps.holders]
        self._idle += [(kind, last) for kind, last in ended if last.template.function]
        wanted = run.grant[0].node, flavour_of(run)
        self._busy[run.lease] = wanted, replace(run, attempts=[])
        kinds = [kind for kind, _ in self._idle]
        if wanted in kinds:
            del self._idle[kinds.index(wanted)]
        elif len(self._busy) + len(self._idle) > self._most:
            return self._idle.pop(0)[1]
        return None
