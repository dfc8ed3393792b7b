"""What a task has begun: its sandbox, its restart files and its outputs."""

import pytest

from rhapsody.journal.history import read_history
from support import cli, status

SANDBOXED = """
def work():
    note(Path("steps").read_text() if os.path.exists("steps") else "empty")
    Path("steps").write_text("begun")
    assert os.environ["FINISH"] == "yes"

with rh.Session("run", cores=2) as s:
    before = s.submit(len, "before.txt")
    ranks = int(os.environ.get("RANKS", 0)) or None
    task = rh.Task(function=lambda: rh.context().rank or work(), sandbox=True, inputs=["in.txt"], ranks=ranks)
    s.submit(task.options(after=[before])).exception()
"""


def test_a_sandbox_is_kept_for_as_long_as_its_work_is_valid(project):
    project.script(SANDBOXED)
    project.write("in.txt", "1")
    project.write("before.txt", "1")
    assert project.run(FINISH="no") == ["empty"]
    assert project.run(FINISH="no") == ["begun"]
    assert project.run(FINISH="no", RANKS="2") == ["begun"]
    project.write("in.txt", "22")
    assert project.run(FINISH="no") == ["empty"]
    project.write("before.txt", "22")
    assert project.run(FINISH="no") == ["empty"]
    assert project.run(FINISH="no", RHAPSODY_FRESH="1") == ["empty"]
    assert project.run(FINISH="yes") == ["begun"]
    assert project.run(FINISH="yes") == []
    assert len(list(project.folder.glob("run/sandboxes/*/steps"))) == 4  # nothing was deleted


RESTARTING = """
restart = rh.Restart(signal="USR1", when="state.*", args=["{file}"])
line = 'echo "from ${2:-nothing}" >> "$LOG"; echo "$1" > state.1; [ "$FINISH" = yes ]'
with rh.Session("run", cores=2) as s:
    s.submit(rh.Task(shell=line, inputs=["in.txt"], restart=restart), os.environ.get("T", "300")).exception()
"""


def test_a_program_goes_on_only_from_its_own_valid_restart_files(project):
    def began_from(**env):
        (line,) = project.run(**{"FINISH": "no"} | env)
        return line.split()[-1].rpartition("/")[2]

    project.script(RESTARTING)
    project.write("in.txt", "1")
    assert [began_from(), began_from()] == ["nothing", "state.1"]
    project.write("in.txt", "22")
    assert began_from() == "nothing"
    assert "starts from the beginning, since" in project.said and "in.txt has changed" in project.said
    assert [began_from(T="400"), began_from(T="400"), began_from()] == ["nothing", "state.1", "nothing"]
    assert began_from(FINISH="yes") == "state.1"
    project.write("in.txt", "333")
    assert began_from() == "nothing"


def test_an_output_that_another_task_has_since_written_is_not_taken_for_ones_own(project):
    project.script("""
        def write(text):
            note(text)
            Path("out.txt").write_text(text)

        with rh.Session("run", cores=1) as s:
            report({"write": s.submit(rh.Task(function=write, outputs=["out.txt"]), sys.argv[1])})
    """)
    assert [project.run(text) for text in "abba"] == [["a"], ["b"], [], ["a"]]
    assert "another task has since written" in project.answer["write"]
    assert (project.folder / "out.txt").read_text() == "a"


@pytest.mark.parametrize(("field", "again"), [("", ["0", "1", "2"]), ("resume=True", [])])
def test_tasks_that_write_one_file_in_turn_all_run_again(project, field, again):
    project.script(f"""
        task = rh.Task(shell='echo "$1" | tee -a "$LOG"', stdout="out.txt", {field})
        with rh.Session("run", cores=1) as s:
            print(json.dumps([int(s.submit(task, number).result().stdout) for number in range(3)]))
    """)
    project.run()
    assert project.run() == again
    assert project.answer == ([0, 1, 2] if again else [2, 2, 2])


def test_an_argument_that_is_mended_after_a_failure_and_edited_during_the_next_try_counts(project):
    project.script("""
        def read(path):
            text = Path(path).read_text()
            note(text)
            assert text != "wrong"
            if text == "mended":
                Path(path).write_text("edited meanwhile")

        with rh.Session("run", cores=1) as s:
            s.submit(read, "in.txt").exception()
    """)
    project.write("in.txt", "wrong")
    project.run()
    project.write("in.txt", "mended")
    assert [project.run(), project.run(), project.run()] == [["mended"], ["edited meanwhile"], []]


def test_restart_files_of_unknown_origin_are_used_and_those_of_another_task_are_not_and_both_are_said(project):
    project.script(RESTARTING)
    project.write("in.txt", "1")
    project.write("state.0", "the user's")
    assert project.run(FINISH="no")[0].endswith("state.0")
    assert "goes on from state.0, which was there before" in project.said
    assert project.run(FINISH="no", T="400") == ["from nothing"]
    assert "since another task has used these restart files" in project.said


def test_a_dependent_runs_again_if_its_dependency_did_in_a_run_that_never_reached_it(project):
    project.script("""
        def read(path):
            note("read")
            return Path(path).read_text()

        with rh.Session("run", cores=1) as s:
            text = s.submit(read, "in.txt")
            if sys.argv[1] == "whole":
                print(json.dumps(s.submit(str.upper, text).result()))
    """)
    project.write("in.txt", "old")
    project.run("whole")
    project.write("in.txt", "newer")
    assert project.run("half") == ["read"]
    assert (project.run("whole"), project.answer) == ([], "NEWER")


def test_a_run_has_not_advanced_by_tasks_that_every_run_repeats(project):
    project.script("""
        with rh.Session("run", cores=1) as s:
            s.submit(note, s.submit(rh.Task(function=str, resume=False), "repeated"))
            s.submit(note, sys.argv[1])
    """)
    advanced = [project.run(case) and read_history(project.folder / "run").ended.advanced for case in "aab"]
    assert advanced == [True, False, True]


def test_coupled_tasks_replay_all_or_none(project):
    project.script("""
        with rh.Session("run", cores=2) as s:
            s.submit_together([(note, "a"), (lambda path: note("b"), "in.txt")])
    """)
    project.write("in.txt", "1")
    assert [sorted(project.run()), project.run()] == [["a", "b"], []]
    project.write("in.txt", "22")
    assert sorted(project.run()) == ["a", "b"]


def test_children_replay_with_or_without_their_parent(project):
    project.script("""
        def child(path):
            note(path)
            return len(Path(path).read_text())

        def parent():
            note("parent")
            sizes = [rh.context().submit(child, name + ".txt").result() for name in "ab"]
            assert os.environ["FINISH"] == "yes"
            return sizes

        with rh.Session("run", cores=2) as s:
            future = s.submit(parent)
            print(json.dumps(None if future.exception() else future.result()))
    """)
    project.write("a.txt", "1")
    project.write("b.txt", "1")
    assert project.run(FINISH="no") == ["parent", "a.txt", "b.txt"]
    assert project.run(FINISH="yes") == ["parent"]
    assert (project.run(FINISH="yes"), project.answer) == ([], [1, 1])
    project.write("b.txt", "22")
    assert (project.run(FINISH="yes"), project.answer) == (["parent", "b.txt"], [1, 2])


def test_fresh_forgets_earlier_runs_but_not_in_a_requeued_job(project):
    project.script("""
        with rh.Session("run", cores=1) as s:
            list(s.map(note, sys.argv[1]))
    """)
    assert project.run("ab") == ["a", "b"]
    assert project.run("a", RHAPSODY_FRESH="1") == ["a"]
    assert project.run("a", RHAPSODY_FRESH="1", SLURM_RESTART_COUNT="1") == []
    assert project.run("ab") == ["b"]


def test_the_cli_shows_replayed_tasks(project):
    project.script("""
        with rh.Session("run", cores=1) as s:
            for word in sys.argv[1:]:
                s.submit(rh.Task(command="echo", name=word), word)
    """)
    project.run("one", "two")
    project.run("two")
    project.run("three", "two", "one")
    assert (status("run")["tasks"]["done"], status("run")["replayed"]) == (3, 2)
    assert "3 tasks: 3 done (2 replayed)" in cli("status", "run").stdout
    assert [cli("logs", "run", task).stdout for task in (1, 2, 3)] == ["three\n", "two\n", "one\n"]
    assert cli("why", "run", "one").stdout == "task 3 'one' is done: it was replayed from an earlier run\n"
    assert "did not replay, since no earlier task had its code" in cli("why", "run", "three").stdout


def test_status_is_the_same_from_the_tally_as_from_all_records(project):
    project.script("""
        import time
        with rh.Session("run", cores=2) as s:
            futures = [s.submit(divmod, 1, number % 2) for number in range(30)]
            for future in [s.submit(len, future) for future in futures]:
                future.exception()
            s.submit(time.sleep, 100).terminate()
            s.submit(rh.Task(function=time.sleep, name="left"), 100)
            raise SystemExit(3)
    """)
    project.run(code=3)
    project.run(code=3)
    tallied = status("run")
    assert tallied["tasks"] == {"waiting": 0, "ready": 0, "running": 0, "done": 30, "failed": 30, "cancelled": 2}
    journal = project.folder / "run/journal"
    whole = journal.read_bytes()
    journal.write_bytes(whole[:-1])
    assert status("run") == tallied
    journal.write_bytes(whole[:300] + bytes([whole[300] ^ 1]) + whole[301:])
    assert "is damaged at byte" in cli("status", "run", code=2).stderr
    project.run(code=1)
    assert "is damaged at byte" in project.said
