"""The tasks that a command line names, and sentences about them."""

from collections import Counter
from difflib import get_close_matches
from pathlib import Path

from rhapsody.errors import SpecError
from rhapsody.journal.history import LEFT_OVER, History, TaskHistory
from rhapsody.messages.evidence import REPLAYED, not_replayed
from rhapsody.session.progress import describe_tasks
from rhapsody.specs.units import count, format_joules

MOST_LISTED = 10


def find(run_dir: Path, history: History, which: str) -> list[TaskHistory]:
    """Empty only if `which` names a service."""
    tasks = history.find(which)
    if not tasks and which not in history.services:
        close = get_close_matches(which, {*history.services, *(task.name for task in history.tasks.values())}, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else " `rhapsody status` lists their names."
        raise SpecError(f"the run in {run_dir} has no task or service {which!r}.{hint}")
    return tasks


def sentence(task: TaskHistory, history: History, unfinished: dict[int, str]) -> str:
    """`unfinished` is what the live run has said."""
    is_posted = task.id in history.posted
    rest = REPLAYED if task.replayed and not is_posted else unfinished.get(task.id) or _ending(task, history)
    if history.resumes and not (task.replayed or is_posted):
        rest = rest.removesuffix(".") + not_replayed(task.not_replayed)
    return f"task {task.id} {task.name!r} {rest}"


def tally(tasks: list[TaskHistory]) -> str:
    return describe_tasks(Counter(task.state for task in tasks))


def _ending(task: TaskHistory, history: History) -> str:
    if task.failure:
        return task.failure.message
    if task.state == "done":
        text = f"is done: it ran on {task.node}" + (f", at attempt {task.attempts}" if task.attempts > 1 else "")
        if task.stops:
            text += f", after {count(task.stops, 'stop')} to give way or change its size"
        if task.joules is not None and history.progress and (power := history.progress.power):
            text += f", and used {'an estimated ' * power.estimated}{format_joules(task.joules)}"
        return text
    if task.id in history.posted:
        return LEFT_OVER
    cause = history.ended.cause if history.ended else "it was killed"
    if history.ended and history.ended.out_of_time:
        return f"is left for the next run: this one was out of time, since {cause}"
    return f"had not ended when the run did{f': {cause}' if cause else ''}"
