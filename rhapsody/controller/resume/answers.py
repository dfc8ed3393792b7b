"""Records what services have answered the script or a map, and finds it again in a later run."""

from collections.abc import Iterator

from rhapsody.controller.recorder import Recorder
from rhapsody.controller.resume.files import Inspection
from rhapsody.controller.resume.services import Services
from rhapsody.journal.earlier import Earlier
from rhapsody.messages import control
from rhapsody.messages.allocation import Place
from rhapsody.messages.records import Answered
from rhapsody.messages.values import Blob


class Answers:
    def __init__(self, earlier: Earlier, recorder: Recorder, services: Services, place: Place) -> None:
        self._earlier, self._recorder, self._services, self._place = earlier, recorder, services, place
        self._told: set[str] = set()

    def find(self, question: control.FindAnswers) -> Iterator[control.Notice | control.Reply]:
        found, inspection, complaint = dict[bytes, Blob](), Inspection(self._place), ""
        for offset in self._earlier.answers.pop(question.window, ()):
            record = self._recorder.read(offset)
            assert isinstance(record, Answered)
            if not (complaint := self._services.complaint(record.services)):
                found |= {key: value for key, value in record.values.items() if not inspection.lacks(value)}
        if complaint and not found and complaint not in self._told:
            self._told.add(complaint)
            yield control.Notice(f"answers of an earlier run are asked for again, since {complaint}")
        yield control.Reply(question.ticket, (self._services.now, list(found)), results=list(found.values()))

    def keep(self, answers: control.KeepAnswers) -> None:
        """Not if a broadcast has crossed the calls, since nobody knows which came first."""
        then = self._services.as_in(answers.services, [answers.service])
        if not self._services.complaint(then):
            self._recorder.record(Answered(answers.window, then, answers.values))
