"""Records submitted tasks, and keeps those that replay from the core."""

from collections.abc import Callable
from math import inf

from rhapsody.controller.recorder import Recorder
from rhapsody.controller.resume.answers import Answers
from rhapsody.controller.resume.dossiers import Dossiers, Try
from rhapsody.controller.resume.files import writes
from rhapsody.controller.resume.judge import Judge
from rhapsody.controller.resume.services import Services
from rhapsody.journal.earlier import Earlier
from rhapsody.messages import control
from rhapsody.messages.allocation import Place
from rhapsody.messages.records import Replayed, RunStarted
from rhapsody.messages.tasks import Outcome, Replays, Submit, Template

Verdicts = list[tuple[Outcome | str, int]]
"""For each submission also the offset of its earlier outcome, or 0."""


class Intake:
    def __init__(
        self,
        earlier: Earlier,
        recorder: Recorder,
        started: RunStarted,
        place: Place,
        template_of: Callable[[int], Template | None],
    ) -> None:
        earlier.apply(started, recorder.record(started))
        self.resumes = bool(earlier.results or earlier.unfinished or earlier.answers)
        self.services = Services()
        self.dossiers = Dossiers(self.services, template_of, started.time)
        self.judge = Judge(earlier, recorder, self.services, place)
        self.answers = Answers(earlier, recorder, self.services, place)
        self._earlier, self._recorder = earlier, recorder
        self._group = 0

    def take(self, submits: list[Submit]) -> list[Replays]:
        """Several are a group, which replays all or none. Each is left with the submissions that must run."""
        self._group = submits[0].submissions[0].task if len(submits) > 1 else 0
        for submit in submits:
            self.dossiers.submitted(submit)
        if not self.resumes:
            for submit in submits:
                self._record(submit, {})
            return []
        verdicts = [self._verdicts(submit) for submit in submits]
        if len(submits) > 1:
            self._join(submits, verdicts)
        return [self._carry_out(*pair) for pair in zip(submits, verdicts, strict=True)]

    def on_question(self, question: control.Question) -> control.Reply | None:
        """Answers those that are not for the core."""
        match question:
            case control.Judged():
                return control.Reply(question.ticket)
            case control.Used():
                self.dossiers.on_use(question.task, question.service)
                return control.Reply(question.ticket)
            case control.StartService():
                self.services.on_start(question)
            case control.Broadcast():
                self.services.on_broadcast(question)
        return None

    def _verdicts(self, submit: Submit) -> Verdicts:
        template, judge, take = submit.template, self.judge, self._earlier.results.pop
        verdicts: Verdicts = []
        for given in submit.submissions:
            if offset := take(given.key, 0):
                verdict = judge.verdict(template, given, offset)
                if type(verdict) is Outcome:
                    self._recorder.remember(given.task, offset)  # at once, since the next may depend on it
            else:
                verdict = judge.reason_without_result(template, given)
            if type(verdict) is not Outcome:
                judge.will_run(template, given)
            verdicts.append((verdict, offset))
        return verdicts

    def _join(self, submits: list[Submit], verdicts: list[Verdicts]) -> None:
        """Each member of a group is one submission."""
        all_hold = all(isinstance(verdict, Outcome) for ((verdict, _),) in verdicts)
        if all_hold and len({self.judge.run_of(offset) for ((_, offset),) in verdicts}) == 1:
            return
        for submit, theirs in zip(submits, verdicts, strict=True):
            ((verdict, offset),) = theirs
            if isinstance(verdict, Outcome):
                self._recorder.remember(submit.submissions[0].task, 0)
                self.judge.will_run(submit.template, submit.submissions[0])
                theirs[0] = "a task that it runs together with did not replay", offset

    def _carry_out(self, submit: Submit, verdicts: Verdicts) -> Replays:
        replays, to_run, template = Replays([], [], {}), [], submit.template
        for given, (verdict, offset) in zip(submit.submissions, verdicts, strict=True):
            if isinstance(verdict, Outcome):
                verdict.task = given.task
                replays.outcomes.append(verdict)
                replays.order.append(offset)
                continue
            to_run.append(given)
            if verdict:
                replays.reasons[given.task] = verdict
            if offset:
                self._earlier.superseded[given.key] = offset
                before = self.judge.outcome_at(offset)
                found = frozenset(before.evidence.files if before.evidence else ())
                self.dossiers.tried[given.task] = Try(before.start, before.end, found)
            elif tried := self._earlier.unfinished.pop(given.key, 0):
                self.dossiers.tried[given.task] = Try(tried, self._earlier.failed.get(given.key, inf))
        if replays.outcomes:
            self._recorder.record(Replayed(template.name, [ended.task for ended in replays.outcomes], replays.order))
            self.dossiers.replayed(replays.outcomes)
        submit.submissions = to_run
        if to_run:
            self._record(submit, replays.reasons)
        return replays

    def _record(self, submit: Submit, reasons: dict[int, str]) -> None:
        template, written = submit.template, {}
        for given in submit.submissions:
            if given.lineage:
                self.judge.set_basis(template, given, given.lineage)
            if paths := writes(template, given):
                written[given.task] = paths
        self._recorder.submitted(submit, written, reasons, self._group)
