"""The run directory's file system lets the run down."""

import subprocess
import sys

import pytest

from support import need

SCRIPT = """
def work(number):
    note(number)
    if number == 20 and os.path.exists("fill"):
        os.system("head -c 2000000 /dev/zero >small/filler 2>/dev/null")
    return number, bytes(5000)

with rh.Session("small/run", cores=1) as s:
    print(sum(s.submit(work, number).result()[0] for number in range(40)))
"""


def test_a_full_disk_stops_the_run_with_that_cause_and_it_resumes_afterwards(project):
    need(root=True)
    project.script(SCRIPT)
    (project.folder / "small").mkdir()
    line = f"""
        mount -t tmpfs -o size=1m small small
        export LOG=ran.log
        touch fill; '{sys.executable}' script.py 2>first; echo $?
        rm fill; '{sys.executable}' script.py 2>second; echo $?
        rm small/filler; '{sys.executable}' script.py; echo $?
    """
    done = subprocess.run(["unshare", "--mount", "sh", "-c", line], cwd=project.folder, capture_output=True, text=True)
    assert done.stdout.split() == ["1", "1", "780", "0"], done.stderr
    for name in "first", "second":
        assert "No space left on device" in (project.folder / name).read_text().splitlines()[-1]
    ran = project.log.read_text().split()
    assert ran.count("20") > 1
    assert [number for number in ran if number != "20"] == [str(number) for number in range(40) if number != 20]


def test_large_results_that_fill_the_disk_stop_the_run_too(project):
    need(root=True)
    project.script("""
        import time

        with rh.Session("small/run", cores=1) as s:
            for number in range(40):
                s.submit(rh.Task(function=lambda number: note(number) or time.sleep(0.05) or bytes(300_000)), number)
    """)
    (project.folder / "small").mkdir()
    line = f"mount -t tmpfs -o size=1m small small && LOG=ran.log '{sys.executable}' script.py"
    done = subprocess.run(["unshare", "--mount", "sh", "-c", line], cwd=project.folder, capture_output=True, text=True)
    assert done.returncode == 1 and "No space left on device" in done.stderr
    assert 4 <= len(project.log.read_text().split()) < 40


@pytest.mark.parametrize("error", ["ENOSYS", "524"])
def test_a_run_directory_needs_no_file_lock(project, error):
    need("strace")
    project.script("""
        with rh.Session("run", cores=1) as s:
            print(s.submit(rh.Task(shell='echo ran >>"$LOG"; seq 50000', sandbox=True)).result().returncode)
    """)
    calls = ["-e", "trace=flock,fcntl", "-e", f"inject=flock:error={error}"]
    for _ in range(2):
        done = subprocess.run(
            ["strace", "-fy", "-o", "calls", *calls, "-E", "LOG=" + str(project.log), sys.executable, "script.py"],
            cwd=project.folder,
            capture_output=True,
            text=True,
        )
        assert done.stdout == "0\n", done.stderr
        calls_there = [call for call in (project.folder / "calls").read_text().splitlines() if "/run/" in call]
        assert calls_there and not [call for call in calls_there if "flock" in call or "LK" in call]
    assert project.log.read_text() == "ran\n"
