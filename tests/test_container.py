"""`container`: the command lines that Apptainer is given, as a stand-in sees them."""

import json
import os
import shlex
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import rhapsody as rh
from software import executable, launch_failure, make_venv, whose
from support import MELT, MELT_STEP_250, ROOT, need_lammps, thermo_lines

AWKWARD = 'a "b", c:d $(touch x)'


@pytest.fixture(scope="module")
def s(tmp_path_factory):
    with suppress(EOFError), rh.Session(tmp_path_factory.mktemp("run"), cores=2, gpus=1) as session:
        yield session
        raise EOFError


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    folder = tmp_path_factory.mktemp("image")
    make_venv(folder)
    executable(folder / "bin/solver", '#!/bin/sh\nprintf "%s\\n" "$@"\n')
    return folder


@pytest.fixture
def inside(image, tmp_path):
    """The fields of a task in the image. As at many sites, only setup puts Apptainer on PATH."""
    stand_in = shlex.join([sys.executable, "-I", "-S", str(ROOT / "tests/scripts/apptainer.py")])
    executable(tmp_path / "bin/apptainer", f'#!/bin/sh\nCALLS={tmp_path}/calls exec {stand_in} "$@"\n')
    return {"container": image, "setup": f"PATH={tmp_path}/bin:$PATH"}


def last_call():
    return json.loads(Path("calls").read_text().splitlines()[-1])


def is_bound(path):
    mounts = last_call()["mount"].items()
    return any(source == destination and Path(path).is_relative_to(source) for destination, source in mounts)


def test_a_command_gets_its_arguments_variables_and_folders(s, inside, image, tmp_path_factory):
    workdir, data = tmp_path_factory.mktemp("work") / AWKWARD, tmp_path_factory.mktemp("data") / "in"
    workdir.mkdir()
    data.touch()
    task = rh.Task(command="solver", workdir=workdir, inputs=data, sandbox=True, env={"NOTE": AWKWARD}, **inside)
    done = s.submit(task, AWKWARD, "--nv").result()
    call = last_call()
    assert done.stdout == f"{AWKWARD}\n--nv\n"
    assert (call["image"], call["argv"], call["pwd"]) == (str(image), ["solver", AWKWARD, "--nv"], str(done.workdir))
    assert all(map(is_bound, (workdir, data, done.workdir))) and not is_bound(image) and not call["nv"]
    firm = {"APPTAINER_NO_EVAL": "1", "APPTAINERENV_NOTE": AWKWARD, "APPTAINERENV_OMP_NUM_THREADS": "1"}
    assert call["settings"].items() >= firm.items()


def test_a_task_with_a_gpu_gets_the_driver_and_its_mask(s, inside):
    s.submit(rh.Task(shell="solver", gpus=1, **inside)).result()
    assert last_call()["nv"] and last_call()["settings"]["APPTAINERENV_CUDA_VISIBLE_DEVICES"] == "0"


def test_functions_ranks_and_models_run_in_the_images_python(s, inside, image):
    class Model:
        def __call__(self, inputs):
            return [whose() for _ in inputs]

    expected = (str(image), "mint")
    assert s.submit(rh.Task(function=whose, **inside)).result() == expected
    assert not is_bound(sys.prefix)
    ranks = rh.Task(function=lambda: (whose(), rh.context().comm.allreduce(1)), ranks=2, **inside)
    assert s.submit(ranks).result() == [(expected, 2)] * 2
    model = s.start(rh.Service("model", model=Model, **inside))
    assert model.call(0) == expected
    model.stop()


def test_each_rank_enters_the_image_under_the_launcher_of_its_mpi(s, inside):
    need_lammps()
    log = s.submit(rh.Task(command=["lmp", "-in", MELT], inputs=MELT, ranks=2, **inside)).result().stdout
    assert thermo_lines(log).count(MELT_STEP_250) == 1 and "on 2 procs" in log
    assert Path("calls").read_text().count('"argv": ["lmp",') == 2


def test_a_staged_image_runs_from_its_copy(s, inside):
    executable(Path("small/bin/where"), '#!/bin/sh\necho "$0 $RHAPSODY_SCRATCH"\n')
    task = rh.Task(command="where", container="small", stage="small", setup=inside["setup"])
    program, scratch = s.submit(task).result().stdout.split()
    assert program == f"{scratch}/small/bin/where" and is_bound(scratch)


def test_what_is_missing_or_broken_is_named(s, inside, tmp_path):
    task = rh.Task(command="solver", **inside)
    Path("broken.sif").touch()
    assert f"the image {tmp_path}/no.sif does not exist" in launch_failure(s.submit(task.options(container="no.sif")))
    assert "FATAL: could not open" in launch_failure(s.submit(task.options(container="broken.sif")))
    assert "no executable 'slover' on the PATH of the image" in launch_failure(s.submit(task.options(command="slover")))


def test_a_machine_without_apptainer_says_so(image, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    with rh.Session(cores=1) as s:
        assert "needs apptainer or singularity" in launch_failure(s.submit(rh.Task(command="solver", container=image)))
