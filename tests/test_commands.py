"""Command and shell tasks, and their files."""

import os
import sys
from pathlib import Path

import pytest

import rhapsody as rh
from support import is_gone

AWKWARD = ["two words", "$(touch pwned)", "it's", '"q"', "a\nb", "", "*", "naïve"]


def test_arguments_extend_the_command_line_as_text(s, tmp_path):
    done = s.submit(rh.Task(command=["printf", "%s|"]), 1.5, tmp_path, s.submit(int, "7"), *AWKWARD).result()
    assert done.stdout == "".join(f"{value}|" for value in [1.5, tmp_path, 7, *AWKWARD])
    assert (done.returncode, done.stderr, done.workdir) == (0, "", tmp_path)


def test_a_shell_script_gets_its_arguments_as_data(s):
    done = s.submit(rh.Task(shell='printf "%s|" "$@"; echo "$1" >&2'), *AWKWARD).result()
    assert (done.stdout, done.stderr) == ("|".join(AWKWARD) + "|", "two words\n")
    assert not Path("pwned").exists()


def test_a_failed_command_gives_its_code_and_last_lines(s):
    with pytest.raises(rh.TaskFailed, match=r"(?s)exited with code 3.*ERROR: lost atoms.*line 9999$") as caught:
        s.submit(rh.Task(shell="echo 'ERROR: lost atoms'; seq -f 'line %g' 9999 >&2; exit 3")).result()
    assert (caught.value.reason, caught.value.returncode) == ("exit", 3)
    assert len(str(caught.value)) < 2000


def test_a_command_killed_by_a_signal_says_which(s):
    with pytest.raises(rh.TaskFailed, match="SIGSEGV") as caught:
        s.submit(rh.Task(shell="kill -SEGV $$")).result()
    assert (caught.value.reason, caught.value.returncode) == ("signal", -11)


def test_much_and_undecodable_output_is_kept(s):
    done = s.submit(rh.Task(shell=r"seq 1000000; printf '\xff' >/dev/stderr; echo more >/dev/stderr")).result()
    assert done.stdout.split() == [str(number) for number in range(1, 1_000_001)]
    assert done.stderr == "\ufffdmore\n"


def test_many_commands_keep_their_own_output(s):
    futures = [s.submit(rh.Task(command=["echo"]), number) for number in range(400)]
    assert [future.result().stdout for future in futures] == [f"{number}\n" for number in range(400)]


def test_a_dependent_reads_a_commands_output(s):
    assert s.submit(lambda done: int(done.stdout) + 1, s.submit(rh.Task(command="echo 41"))).result() == 42


def test_a_command_reads_no_input(s):
    assert s.submit(rh.Task(command=["cat"])).result().stdout == ""


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (["no-such-program"], "no executable 'no-such-program' on PATH"),
        (["./absent"], "absent does not exist"),
        (["./plain"], "plain is not executable"),
        (["echo hello"], "each argument as an item"),
    ],
)
def test_a_missing_executable_is_named_at_once_even_when_all_cores_are_busy(s, command, cause):
    Path("plain").touch()
    busy = s.submit(rh.Task(command=["sleep", "600"], cores=2))
    with pytest.raises(rh.TaskFailed, match=cause) as caught:
        s.submit(rh.Task(command=command)).result(timeout=30)
    assert caught.value.reason == "launch"
    busy.terminate()


def test_a_dependency_may_build_the_executable(s):
    build = s.submit(rh.Task(shell="printf '#!/bin/sh\\necho built' > tool; chmod +x tool"))
    assert s.submit(rh.Task(command=["./tool"], after=build)).result().stdout == "built\n"
    with pytest.raises(rh.TaskFailed, match="other does not exist"):
        s.submit(rh.Task(command=["./other"], after=build)).result()


def test_each_task_has_a_sandbox_of_its_own_with_inputs_and_files(s):
    Path("data").mkdir()
    Path("data/in put.txt").write_text("linked\n")
    task = rh.Task(
        command=["./run.sh"],
        sandbox=True,
        inputs=["data/in put.txt"],
        files={"run.sh": "#!/bin/sh\ncat 'in put.txt' conf/a", "conf/a": "${written}\r\n"},
    )
    first, second = s.submit(task).result(), s.submit(task).result()
    assert first.stdout == second.stdout == "linked\n${written}\r\n"
    assert first.workdir != second.workdir and s.run_dir in first.workdir.parents


def test_attempts_share_a_sandbox(s):
    task = rh.Task(shell="echo x >> tries; [ $(wc -l < tries) = 3 ] && echo third", sandbox=True, retries=2)
    assert s.submit(task).result().stdout == "third\n"


def test_the_sandbox_of_a_task_that_runs_again_is_neither_reused_nor_lost():
    task = rh.Task(shell="ls; touch made", sandbox=True, resume=False)
    for _ in range(2):
        with rh.Session("run", cores=1) as session:
            assert session.submit(task).result().stdout == ""
    assert len(list(Path("run/sandboxes").glob("*/made"))) == 2


def test_missing_inputs_and_workdirs_are_named(s):
    with pytest.raises(rh.TaskFailed, match=r"No such input.*in\.lj"):
        s.submit(rh.Task(command="true", inputs=["in.lj"])).result()
    with pytest.raises(rh.TaskFailed, match="nowhere") as caught:
        s.submit(rh.Task(command="true", workdir="nowhere")).result()
    assert caught.value.reason == "launch"


def test_a_missing_output_fails_the_task_and_its_dependents(s):
    lazy = s.submit(rh.Task(command="touch a", outputs=["a", "b.dat"]))
    dependent = s.submit(print, lazy)
    with pytest.raises(rh.TaskFailed, match=r"output 'b\.dat'") as caught:
        lazy.result()
    assert caught.value.reason == "output"
    with pytest.raises(rh.DependencyFailed):
        dependent.result()


def test_streams_go_to_the_files_that_the_task_names(s):
    both = rh.Task(shell="echo out; echo err >&2", stdout="logs/all", stderr="logs/all")
    for _ in range(2):
        assert s.submit(both).result().stdout == Path("logs/all").read_text() == "out\nerr\n"
    with pytest.raises(rh.TaskFailed, match="the cause"):
        s.submit(rh.Task(shell="echo the cause >&2; false", stderr="err.txt")).result()


def test_env_adds_to_the_scripts_environment(s):
    done = s.submit(rh.Task(shell='echo "$N|$HOME|$PWD"', env={"N": 3})).result()
    assert done.stdout == f"3|{os.environ['HOME']}|{Path.cwd()}\n"


def test_what_a_command_leaves_in_the_background_ends_with_it(s):
    done = s.submit(rh.Task(shell="sleep 600 & echo $!; setsid sleep 600 & echo $!")).result()
    assert all(is_gone(int(pid)) for pid in done.stdout.split())


def test_a_timeout_gives_a_command_the_chance_to_tidy_up(s):
    program = "import signal, time; signal.signal(15, lambda *_: exit(open('tidied', 'w') and 0)); time.sleep(600)"
    with pytest.raises(rh.TaskFailed) as caught:
        s.submit(rh.Task(command=[sys.executable, "-c", program], timeout=2)).result()
    assert caught.value.reason == "timeout" and Path("tidied").exists()


def test_arguments_that_no_command_line_can_hold_are_refused(s):
    echo = rh.Task(command="echo")
    with pytest.raises(rh.SpecError, match=r"Unpack it with \*"):
        s.submit(echo, ["-n", "x"])
    with pytest.raises(rh.SpecError, match="no keywords"):
        s.submit(echo, cores=2)
    with pytest.raises(rh.TaskFailed, match="not None"):
        s.submit(echo, s.submit(print)).result()


def test_a_task_stuck_on_a_named_pipe_holds_up_nothing_else(s):
    os.mkfifo("pipe")
    assert s.submit(rh.Task(command="true", stdout="pipe", timeout=0.5)).exception().reason == "timeout"
    assert s.submit(abs, -1).result() == 1
