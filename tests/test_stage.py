"""`stage` on one machine."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import rhapsody as rh
from software import executable, launch_failure
from support import ROOT, need, started, until


def read(name):
    return Path(os.environ["RHAPSODY_SCRATCH"], name).read_text()


@pytest.fixture
def disk(tmp_path, monkeypatch):
    (tmp_path / "disk").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "disk"))
    return tmp_path / "disk"


def test_one_copy_serves_every_task_and_goes_with_the_run(disk):
    Path("data/locked").mkdir(parents=True)
    Path("first").write_text("one")
    Path("data/locked/link").symlink_to("../../first")
    Path("data/locked").chmod(0o555)
    (disk / "unrelated").touch()
    function = rh.Task(function=read, stage="data")
    with rh.Session(cores=2) as s:
        assert [f.result() for f in [s.submit(function, "data/locked/link") for _ in range(4)]] == ["one"] * 4
        Path("first").write_text("two")
        shell = rh.Task(shell='cd "$RHAPSODY_SCRATCH"; cat data/locked/link; stat -c %A data/locked', stage="./data/")
        assert s.submit(shell).result().stdout == "onedrwxr-xr-x\n"
        assert s.submit(function.options(ranks=2), "data/locked/link").result() == ["one"] * 2
        assert len(list(disk.glob("*/*/data"))) == 1
    assert os.listdir(disk) == ["unrelated"]


def test_the_site_names_the_disk(tmp_path, monkeypatch):
    Path("site.toml").write_text('version = 1\nlocal_disk = "${DISKS}/fast"\n')
    monkeypatch.setenv("RHAPSODY_SITE", str(tmp_path / "site.toml"))
    task = rh.Task(shell='ls "$RHAPSODY_SCRATCH"/*', stage="site.toml")
    with rh.Session(cores=1) as s:
        assert "has no $DISKS" in launch_failure(s.submit(task))
    monkeypatch.setenv("DISKS", str(tmp_path))
    with rh.Session(cores=1) as s:
        assert s.submit(task).result().stdout.startswith(f"{tmp_path}/fast/")
    assert os.listdir("fast") == []


def test_setup_finds_the_copy(s):
    executable(Path("-to ols/tool"), "#!/bin/sh\necho $0\n")
    task = rh.Task(command="tool", stage="-to ols", setup='PATH="$RHAPSODY_SCRATCH/-to ols:$PATH"')
    assert s.submit(task).result().stdout.endswith("-staged/files/-to ols/tool\n")


def test_what_a_dependency_makes_can_be_staged(s):
    task = rh.Task(function=read, stage="made")
    assert "made cannot be staged, since it does not exist" in launch_failure(s.submit(task, "made"))
    assert s.submit(task.options(after=s.submit(rh.Task(shell="echo new >made"))), "made").result() == "new\n"


def test_two_paths_of_one_name_are_refused(s):
    for folder in "ab":
        Path(folder, "same").mkdir(parents=True)
    with pytest.raises(rh.SpecError, match=r"would both be \$RHAPSODY_SCRATCH/same"):
        rh.Task(function=int, stage=["a/same", "b/same"])
    s.submit(rh.Task(function=int, stage="a/same")).result()
    assert "a/same is $RHAPSODY_SCRATCH/same already" in launch_failure(s.submit(rh.Task(function=int, stage="b/same")))


def test_a_full_disk_is_named_and_keeps_no_part(disk):
    need(root=True)
    Path("large").write_bytes(b"x" * 2_000_000)
    Path("small").write_bytes(b"x" * 500_000)
    script = """if True:
        import rhapsody as rh
        with rh.Session(cores=1) as s:
            for name in ("large", "small"):
                print(s.submit(rh.Task(command="true", stage=name)).exception())
    """
    line = ["sh", "-c", 'mount -t tmpfs -o size=1m disk "$TMPDIR" && "$@"', "sh", sys.executable, "-c", script]
    done = subprocess.run([ROOT / "tests/bin/offline", *line], capture_output=True, text=True, check=True)
    assert "No space left on device" in done.stdout and done.stdout.endswith("\nNone\n")


def test_the_copy_goes_when_the_script_is_killed(disk):
    Path("data").touch()
    script = """if True:
        import rhapsody as rh, support
        with rh.Session(cores=1) as s:
            s.submit(rh.Task(function=support.hold, stage="data"), "gate")
    """
    with subprocess.Popen([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(ROOT / "tests")}) as run:
        started("gate")
        copies = list(disk.glob("*/*/data"))
        run.send_signal(signal.SIGKILL)
    assert copies
    until(lambda: not os.listdir(disk))
