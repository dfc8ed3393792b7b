"""A task replays until a file or program that it used changes. tests/test_keys.py changes the parts of its key."""

import os
import shutil
from types import SimpleNamespace

import pytest

SCRIPT = """
import collections, dataclasses, functools

@dataclasses.dataclass
class Settings:
    path: str

    def run(self, case):
        note(case)

def uses(case, *args, **kwargs):
    note(case)

def makes(case):
    note(case)
    Path(case + ".out").write_text("made")

def large(case):
    note(case)
    return bytes(100_000)

def fails_at_first(case):
    note(case)
    assert os.path.exists("mended")

def function(case, *args, code=uses, **fields):
    futures[case] = s.submit(rh.Task(function=code, **fields), case, *args)
    return futures[case]

def shell(case, line, *args, **fields):
    futures[case] = s.submit(rh.Task(shell=f'echo {case} >> "$LOG"; {line}', **fields), *args)

def command(case, program, *args, **fields):
    futures[case] = s.submit(rh.Task(command=[program, case], **fields), *args)

futures = {}
with rh.Session("run", cores=2) as s:
    function("text_argument", "text_argument.txt")
    function("path_argument", Path("path_argument.txt").absolute())
    function("nested_argument", {"files": [("nested_argument.txt",)]})
    function("object_argument", Settings("object_argument.txt"))
    futures["keyword_argument"] = s.submit(uses, "keyword_argument", file="keyword_argument.txt")
    function("method", code=Settings("method.txt").run)
    function("partial", code=functools.partial(uses, file="partial.txt"))
    function("other_containers", collections.deque([collections.UserDict(a="other_containers.txt")]))
    function("reader", s.submit(rh.Task(command="true", stdout="reader.txt")))
    function("same_size_and_content", "same_size_and_content.txt")
    function("same_time", "same_time.txt")
    function("removed", "removed.txt")
    function("linked", "link.txt")
    function("input", inputs=["input.txt"])
    function("input_folder", inputs=["folder"])
    function("staged", stage=["staged.txt"])
    function("rank_argument", "rank_argument.txt", ranks=2)
    function("output", code=makes, outputs=["output.out"])
    function("large_result", code=large)
    function("sandbox", code=makes, sandbox=True)
    function("failed", code=fails_at_first)
    function("forced", "forced.txt", resume=True)
    parent = function("parent", "parent.txt")
    function("grandchild", function("child", [parent]))
    function("follower", after=[parent])
    futures["named_by_a_result"] = s.submit(uses, "named_by_a_result", s.submit(str.lower, "NAMED_BY_A_RESULT.TXT"))
    command("command_argument", "steady", "command_argument.txt")
    command("option", "steady", "--in=option.txt")
    command("executable", "rebuilt")
    command("executable_by_path", "./by_path")
    command("shadowed", "shadowed")
    command("from_setup", "from_setup", setup="export PATH=$PWD/module:$PATH")
    command("setup_script", "steady", setup="source setup_script.txt")
    command("stdout", "steady", stdout="stdout.out")
    shell("shell_word", "cat shell_word.txt")
    shell("shell_argument", 'cat "$1"', "shell_argument.txt")
    shell("after_comment", "# don't forget\\ncat after_comment.txt # it's needed")
    shell("substituted", 'echo "$(cat substituted.txt)"')
    shell("in_pwd", 'cat "$PWD/in_pwd.txt"')
    shell("spelled", 'n=ed; cat "$1$n.${2}"', "spell", "txt")
    shell("after_cd", "cd sub && cat after_cd.txt")
    shell("wrapped_in_shell", "timeout 60 nice wrapped_in_shell ignored")
    futures["wrapped"] = s.submit(rh.Task(command="env A=1 wrapped wrapped"))
    futures["bash_flags"] = s.submit(rh.Task(command=["bash", "-ec", "cat bash_flags.txt; steady bash_flags"]))
    shell("shell_program", "true | in_shell ignored > /dev/null")

    function("steady_function", "steady.txt", inputs=["steady.txt"])
    function("steady_dependent", function("steady_parent"), after=[futures["steady_function"]])
    function("steady_sandbox", code=makes, sandbox=True, outputs=["steady_sandbox.out"], inputs=["steady.txt"])
    function("steady_ranks", ranks=2)
    function("steady_folder_argument", ".")
    command("steady_command", "steady", "steady.txt")
    shell("steady_appender", "date >> appended.txt")
    shell("steady_writer", 'date > "$1"', "written.txt")
    shell("steady_declared_writer", 'date >> "$1"', "declared.txt", outputs=["declared.txt"])
    function("never", resume=False)
    report(futures)
"""
PROGRAM = '#!/bin/sh\n[ "$1" = ignored ] || echo "$1" >> "$LOG"\n'
EDITED = (
    *("text_argument", "path_argument", "nested_argument", "object_argument", "keyword_argument", "input", "staged"),
    *("rank_argument", "forced", "parent", "named_by_a_result", "command_argument", "option", "setup_script"),
    *("shell_word", "shell_argument", "method", "partial", "other_containers", "reader", "after_comment"),
    *("substituted", "spelled", "in_pwd", "bash_flags"),
)
REBUILT = {
    "executable": "bin/rebuilt",
    "executable_by_path": "by_path",
    "from_setup": "module/from_setup",
    "shell_program": "bin/in_shell",
    "wrapped": "bin/wrapped",
    "wrapped_in_shell": "bin/wrapped_in_shell",
    "after_cd": "sub/after_cd.txt",
}
REASONS = {
    **{case: f"/{case}.txt has changed" for case in (*EDITED, "same_size_and_content", "same_time")},
    **{case: f"/{path} has changed" for case, path in REBUILT.items()},
    "removed": "/removed.txt is gone",
    "linked": "/link.txt has changed",
    "input_folder": "/folder has changed",
    "output": "/output.out is gone",
    "stdout": "/stdout.out is gone",
    "sandbox": "is gone",
    "large_result": "its result is missing from",
    "shadowed": "shadowed is no longer ",
    "child": "on which it depends, did not replay",
    "grandchild": "on which it depends, did not replay",
    "follower": "on which it depends, did not replay",
    "failed": "it failed last time",
    "never": "it has resume=False",
}


def change_everything(project):
    folder = project.folder
    for case in EDITED:
        project.write(f"{case}.txt", "# edited")
    for path in REBUILT.values():
        project.write(path, PROGRAM + "# rebuilt")
    os.utime(folder / "same_size_and_content.txt", (1, 1))
    before = (folder / "same_time.txt").stat()
    project.write("same_time.txt", "# longer")
    os.utime(folder / "same_time.txt", ns=(before.st_atime_ns, before.st_mtime_ns))
    project.write("target.txt", "# edited")
    project.write("folder/deep/new.txt", "")
    project.write("first/shadowed", PROGRAM, executable=True)
    project.write("mended", "")
    for name in ("removed.txt", "output.out", "stdout.out"):
        (folder / name).unlink()
    shutil.rmtree(next(folder.glob("run/sandboxes/*/sandbox.out")).parent)
    for values in folder.glob("run/segments/*.values"):
        values.unlink()


@pytest.fixture(scope="module")
def runs(shared_project):
    project = shared_project
    project.script(SCRIPT)
    others = ("same_size_and_content", "same_time", "removed", "target", "folder/deep/old", "steady")
    for name in (*EDITED, *others, "appended", "declared"):
        project.write(f"{name}.txt", "#")
    for path in (*REBUILT.values(), "bin/steady", "bin/shadowed"):
        project.write(path, PROGRAM, executable=True)
    (project.folder / "link.txt").symlink_to("target.txt")
    project.env["PATH"] = f"{project.folder}/first:{project.folder}/bin:{os.environ['PATH']}"

    def run():
        return SimpleNamespace(ran=set(project.run()), why=project.answer, said=project.said)

    first, again = run(), run()
    change_everything(project)
    return SimpleNamespace(first=first, again=again, changed=run(), last=run())


def test_a_first_run_runs_everything_and_does_not_speak_of_replay(runs):
    assert runs.first.ran == set(runs.first.why)
    assert "replay" not in runs.first.said + str(runs.first.why).replace("test_a_first_run", "")


def test_a_second_run_replays_what_has_finished(runs):
    assert runs.again.ran == {"failed", "never"}
    assert runs.again.why["child"].endswith("is done: it was replayed from an earlier run.")
    assert f"({len(runs.again.why)} replayed), 1 failed" in runs.again.said


def test_after_changes_exactly_the_tasks_concerned_run_again(runs):
    assert runs.changed.ran == set(REASONS)


@pytest.mark.parametrize("case", REASONS)
def test_why_says_why_a_task_did_not_replay(runs, case):
    assert REASONS[case] in runs.changed.why[case].partition("; it did not replay, since ")[2]


def test_what_ran_again_replays_afterwards(runs):
    assert runs.last.ran == {"never"}
