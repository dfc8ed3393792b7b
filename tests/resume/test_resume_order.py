"""A script that acts on whichever task ends first goes the same way again, with the same values."""

import random

import pytest

from rhapsody.journal.history import read_history

SCRIPT = """
import asyncio, queue, random, time
from concurrent.futures import as_completed

def step(way, value):
    note(way)
    time.sleep(random.SystemRandom().uniform(0.03, 0.06))
    return value

def with_next_ended(submit):
    running, seen = {submit(n) for n in range(4)}, []
    while running:
        first = next(as_completed(running))
        running.remove(first)
        seen.append(first.result())
        if len(seen) < 12:
            running.add(submit(hash(tuple(seen))))
    return seen

def with_as_completed(submit):
    return [future.result() for future in as_completed([submit(n) for n in range(12)])]

def with_callbacks(submit):
    ended, seen = queue.Queue(), []
    for n in range(4):
        submit(n).add_done_callback(ended.put)
    while len(seen) < 15:
        seen.append(ended.get(timeout=100).result())
        if len(seen) < 12:
            submit(hash(tuple(seen))).add_done_callback(ended.put)
    return seen

def with_asyncio(submit):
    async def main():
        return [await next_one for next_one in asyncio.as_completed([submit(n) for n in range(12)])]
    return asyncio.run(main())

def with_polling(submit):
    futures = [submit(n) for n in range(12)]
    while not all([future.done() for future in futures]):
        time.sleep(0.001)
    return [future.result() for future in futures]

with rh.Session("run", cores=4) as s:
    ways = with_next_ended, with_as_completed, with_callbacks, with_asyncio, with_polling
    print(json.dumps({way.__name__: way(lambda value: s.submit(step, way.__name__, value)) for way in ways}))
"""


def test_replayed_tasks_end_in_their_recorded_order(project):
    project.script(SCRIPT)
    assert project.run()
    first = project.answer
    assert project.run() == []
    assert project.answer == first


def test_a_script_that_polls_need_not_look_once_for_each_task(project):
    project.script("""
        with rh.Session("run", cores=1) as s:
            total = s.submit(sum, [s.submit(abs, number) for number in range(500)])
            s.submit(rh.Task(command="true", resume=False)).running()  # by now every verdict has arrived
            print(json.dumps(total.done()))
    """)
    project.run()
    project.run()
    assert project.answer is True


def test_a_replayed_object_is_of_the_scripts_own_class(project):
    project.script("""
        import dataclasses, enum

        class Phase(enum.Enum):
            SOLID = 1

        @dataclasses.dataclass
        class Sample:
            phase: Phase

        def make():
            note("make")
            return Sample(Phase.SOLID)

        def check(sample, run):
            return isinstance(sample, Sample) and sample.phase is Phase.SOLID

        with rh.Session("run", cores=1) as s:
            sample = s.submit(make)
            print(json.dumps([sample.result() == Sample(Phase.SOLID), s.submit(check, sample, sys.argv[1]).result()]))
    """)
    assert (project.run(1), project.answer) == (["make"], [True, True])
    assert (project.run(2), project.answer) == ([], [True, True])


@pytest.mark.parametrize("seed", range(4))
def test_a_run_goes_on_from_a_journal_that_was_cut_anywhere(project, seed):
    project.script("""
        def add(number, total):
            note(number)
            return total + number

        with rh.Session("run", cores=1) as s:
            total = 0
            for number in range(50):
                total = s.submit(add, number, total)
            print(total.result())
    """)
    project.run()
    journal = project.folder / "run/journal"
    whole = journal.read_bytes()
    journal.write_bytes(whole[: random.Random(seed).randrange(len(whole))])
    kept = sum(task.state == "done" for task in read_history(project.folder / "run").tasks.values())
    assert (project.run(), project.answer) == ([str(number) for number in range(kept, 50)], 1225)
