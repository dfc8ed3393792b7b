"""Decides for each submitted task whether it replays, and else why not."""

from bisect import bisect_right
from functools import partial

from rhapsody import plugins
from rhapsody.controller.recorder import Recorder
from rhapsody.controller.resume.files import Inspection, may_write, writes
from rhapsody.controller.resume.gate import Look
from rhapsody.controller.resume.services import Services
from rhapsody.journal.earlier import Earlier
from rhapsody.messages.allocation import Place
from rhapsody.messages.base import Message
from rhapsody.messages.evidence import Lineage
from rhapsody.messages.store import STORE
from rhapsody.messages.tasks import Outcome, Submission, Submit, SubmitTogether, Template


class Judge:
    def __init__(self, earlier: Earlier, recorder: Recorder, services: Services, place: Place) -> None:
        self._earlier, self._recorder, self._services, self._place = earlier, recorder, services, place
        self._this_run = earlier.runs[-1]
        self.repeating: set[int] = set()
        """The tasks that every later run will run again too."""
        self._complaints: dict[bytes, str] = {}
        """What the look at each task's files has found."""

    def plan_look(self, messages: list[Message]) -> Look | None:
        results, with_files = self._earlier.results, self._earlier.with_files
        if not results:
            return None
        due = []
        for submit in _submits(messages):
            template = submit.template
            due += [
                (template, given, results[given.key])
                for given in submit.submissions
                if (may_write(template, given) or given.key in with_files) and given.key in results
            ]
        return partial(self._look, due) if due else None

    def verdict(self, template: Template, given: Submission, offset: int) -> Outcome | str:
        """The outcome at `offset`, or why it does not hold."""
        complaint = self._complaints.pop(given.key, "") if self._complaints else ""
        if template.resume is False:
            return "it has resume=False"
        if given.refusal:
            return "its program is gone"
        for dependency in given.needs + given.after:
            theirs = self._recorder.offset(dependency)
            if not 0 < theirs < offset:
                since = "ran again in an earlier run" if 0 < theirs < self._this_run else "did not replay"
                return f"task {dependency}, on which it depends, {since}"
        if given.sandbox and (writer := self._earlier.writers.get(given.sandbox)) != given.key:
            return "it has since run at another size" if writer else "the run directory has moved, with its sandbox"
        if complaint:
            return complaint
        outcome = self.outcome_at(offset)
        if template.resume is None:
            for path in writes(template, given):
                if self._earlier.writers.get(path, given.key) != given.key:
                    return self._each_time(given, f"another task has since written {path}")
            if template.runtime != "workers" and not plugins.is_built_in("runtimes", template.runtime):
                return self._each_time(given, f"the runtime {template.runtime!r} does not tell which files it used")
            if evidence := outcome.evidence:
                if evidence.doubt:
                    return self._each_time(given, evidence.doubt)
                if STORE in evidence.services:
                    self.repeating.add(given.task)
                return self._services.complaint(evidence.services) or outcome
        return outcome

    def will_run(self, template: Template, given: Submission) -> None:
        repeating = self.repeating
        if template.resume is False or not template.keyed or not repeating.isdisjoint(given.needs + given.after):
            repeating.add(given.task)
        # The earlier writer of these paths cannot replay any more.
        if writers := self._earlier.writers:
            writers |= {path: given.key for path in writes(template, given) if path in writers}

    def reason_without_result(self, template: Template, given: Submission) -> str:
        """Empty for a task that is simply new."""
        earlier = self._earlier
        if given.key in earlier.unfinished:
            return "it failed last time" if given.key in earlier.failed else "it had not finished"
        return "" if template.keyed else "its function refers to something that cannot be hashed"

    def set_basis(self, template: Template, given: Submission, lineage: Lineage) -> None:
        """It is the latest event that makes stale whatever the task had begun before."""
        of_dependencies = self._last_run_of_dependencies(given)
        own = self._this_run if template.resume is False else self._earlier.finished_lineages.get(lineage.name, 0)
        lineage.basis = f"{self._earlier.epoch} {max(own, of_dependencies)}"
        lineage.dependency_ran = of_dependencies > own

    def epoch_and_run(self) -> tuple[float, int]:
        return self._earlier.epoch, self._this_run

    def stale_before(self, template: Template, given: Submission) -> tuple[int, str]:
        """Checkpoints that were begun before this offset in the journal are stale, for this reason."""
        return max(
            (self._last_run_of_dependencies(given), "a task on which it depends has run again"),
            (self._earlier.superseded.get(given.key, 0), "it had finished, and did not replay"),
            (self._this_run if template.resume is False else 0, "it has resume=False"),
        )

    def run_of(self, offset: int) -> int:
        """Where the run begins that wrote a record."""
        return self._earlier.runs[bisect_right(self._earlier.runs, offset) - 1]

    def outcome_at(self, offset: int) -> Outcome:
        outcome = self._recorder.read(offset)
        assert isinstance(outcome, Outcome)
        return outcome

    def _last_run_of_dependencies(self, given: Submission) -> int:
        ended = [self._recorder.offset(dependency) or self._this_run for dependency in given.needs + given.after]
        return self.run_of(max(ended)) if ended else 0

    def _each_time(self, given: Submission, reason: str) -> str:
        self.repeating.add(given.task)
        return reason

    def _look(self, due: list[tuple[Template, Submission, int]]) -> None:
        inspection = Inspection(self._place)
        for template, given, offset in due:
            if complaint := inspection.complaint(template, given, self.outcome_at(offset)):
                self._complaints[given.key] = complaint


def _submits(messages: list[Message]) -> list[Submit]:
    submits = []
    for message in messages:
        if type(message) is Submit:
            submits.append(message)
        elif type(message) is SubmitTogether:
            submits += message.members
    return submits
