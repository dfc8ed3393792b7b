"""Saves and restores within one run."""

import os
import signal
import sys
import threading
import time
from pathlib import Path
from random import Random

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file

import rhapsody as rh
from support import controller_of, hold, started, until

MIB = 1 << 20


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def buffers():
    """The sizes of the buffers on the calling task's node."""
    folder = Path(rh.context()._place.scratch, "buffers")
    return [entry.stat().st_size for entry in folder.iterdir()] if folder.exists() else []


def daemon_of(run_dir):
    for process in controller_of(run_dir).children():
        try:
            if "CheckpointDaemon" in " ".join(process.cmdline()):
                return process
        except psutil.Error:
            pass
    return None


def test_a_retry_goes_on_from_the_last_save_which_later_changes_do_not_reach(s):
    def count():
        checkpoint = rh.context().checkpoint
        if found := checkpoint.restore():
            found[1]["array"] += 1  # nor do changes to what was restored
            return checkpoint.restore()
        array = np.zeros(100_000)
        for step in range(5):
            array[:] = step
            checkpoint.save(step, {"array": array, "note": f"step {step}"})
        array[:] = -1
        die()

    step, state = s.submit(rh.Task(function=count, retries=1)).result()
    assert (step, state["note"], set(state["array"])) == (4, "step 4", {4})


def test_restored_arrays_stay_as_they_are_while_the_task_saves_on():
    def keep():
        checkpoint = rh.context().checkpoint
        checkpoint.save(0, np.zeros(MIB))
        _, kept = checkpoint.restore()
        for step in range(1, 8):
            checkpoint.save(step, np.full(MIB, 1.0))
            checkpoint.wait()
        return kept.sum()

    with rh.Session(cores=1) as s:
        assert s.submit(keep).result() == 0


def test_the_run_directory_keeps_the_newest_two_steps_and_memory_is_given_back(steps):
    def save():
        checkpoint = rh.context().checkpoint
        for step in (10, 20, 30, 30, 5):  # the latest save is the newest, whatever its number
            checkpoint.save(step, {"u": np.full(MIB, step)})
            checkpoint.wait()
            assert load_file(steps("run")[-1] / "rank-00000.safetensors")["u"][0] == step
        return checkpoint.restore()[0]

    with rh.Session("run", cores=1) as s:
        assert s.submit(save).result() == 5
        until(lambda: s.submit(buffers).result() == [])
    assert [path.name for path in steps("run")] == ["step-00000030.2", "step-00000005"]
    assert len(list(steps("run")[0].parent.iterdir())) == 2


def test_a_run_does_not_end_before_its_last_step_is_durable(steps):
    def save():
        for step in range(10):
            rh.context().checkpoint.save(step, np.full(4 * MIB, step))
        raise ValueError

    with pytest.raises(ValueError), rh.Session("run", cores=1) as s:
        s.submit(save).result()
    assert steps("run")[-1].name == "step-00000009"


def test_equal_tasks_do_not_share_checkpoints(s):
    def first_try():
        found = rh.context().checkpoint.restore()
        rh.context().checkpoint.save(1, "mine")
        return found

    assert [s.submit(first_try).result() for _ in range(2)] == [None, None]


def test_stuck_storage_skips_steps_and_neither_blocks_a_task_nor_fills_memory(steps):
    def save():
        checkpoint = rh.context().checkpoint
        checkpoint.save(0, np.zeros(10 * MIB))
        checkpoint.wait()
        (daemon := daemon_of("run")).suspend()
        for step in range(1, 20):
            checkpoint.save(step, np.full(10 * MIB, step))
        held = len(buffers())
        daemon.resume()
        checkpoint.wait()
        return held

    with rh.Session("run", cores=1) as s:
        assert s.submit(save).result() == 3
    assert [path.name for path in steps("run")] == ["step-00000001", "step-00000019"]


def test_ranks_get_the_newest_step_that_all_have_saved(s):
    def uneven():
        here = rh.context()
        if here.attempt == 2:
            return here.checkpoint.restore()
        for turn in (0, 1):  # rank 0 is far ahead
            for step in range(20 - 13 * turn) if here.rank == turn else ():
                here.checkpoint.save(step, (here.rank, step))
            here.comm.barrier()
        die()

    assert s.submit(rh.Task(function=uneven, ranks=2, retries=1)).result() == [(6, (0, 6)), (6, (1, 6))]


def test_a_step_that_a_rank_leaves_out_is_no_checkpoint(capfd):
    def lonely(then_wait):
        here = rh.context()
        if here.rank == 1 and then_wait:
            here.checkpoint.save(2, None)
        here.comm.barrier()
        if here.rank == 0:
            here.checkpoint.save(1, None)
            if then_wait:
                here.checkpoint.wait()

    with rh.Session(cores=2) as s:
        with pytest.raises(rh.RhapsodyError, match="step 1 is no checkpoint: every rank must save it"):
            s.submit(rh.Task(function=lonely, ranks=2), True).result()
        s.submit(rh.Task(function=lonely, ranks=2), False).result()
        s.submit(time.sleep, 0.1).result()
    said = capfd.readouterr().err
    assert "has no checkpoint of step 1: a step counts once every rank has saved it" in said
    assert "has no checkpoint from step 1 on: a step counts once every rank has saved it, and rank 1 did not" in said


def test_why_names_the_rank_that_a_wait_is_for(s):
    def save():
        here = rh.context()
        until(lambda: here.rank == 0 or Path("go").exists())
        here.checkpoint.save(7, None)
        here.checkpoint.wait()

    future = s.submit(rh.Task(function=save, ranks=2))
    until(lambda: "waits for rank 1 to save step 7" in future.why())
    Path("go").touch()
    assert future.result() == [None, None]


@pytest.mark.parametrize(("offset", "cause"), [(1, "overlap"), (3, "leave a gap")])
def test_bad_shards_fail_the_save_and_leave_the_last_step(s, offset, cause):
    def save():
        here = rh.context()
        here.checkpoint.save(1, rh.Shard(np.ones(2), 2 * here.rank, 4))
        try:
            here.checkpoint.save(2, rh.Shard(np.ones(2), offset * here.rank, offset + 2))
            here.checkpoint.wait()
        except rh.SpecError as error:
            return str(error), here.checkpoint.restore()[0]

    for error, step in s.submit(rh.Task(function=save, ranks=2)).result():
        assert f"step 2 is not saved: the shards of 'state' {cause}" in error and step == 1


def test_a_state_that_is_too_big_or_cannot_be_pickled_leaves_the_last_step():
    def save():
        checkpoint, errors = rh.context().checkpoint, []
        for step in range(4):  # there is room for only one at a time
            checkpoint.save(step, np.full(5 * MIB, step))
        for bad in (np.broadcast_to(0.0, 10**13), {"log": (n for n in ())}):
            try:
                checkpoint.save(9, bad)
            except rh.RhapsodyError as error:
                errors.append(str(error))
        step, array = checkpoint.restore()
        return errors, step, set(array[::1000])

    with rh.Session(cores=1, memory="100 MiB") as s:
        (too_big, unfit), step, values = s.submit(save).result()
    assert "72.76 TiB is too big for the memory" in too_big and "may take 50 MiB" in too_big
    assert "state['log'] cannot be pickled" in unfit and (step, values) == (3, {3})


def test_a_state_beyond_the_real_memory_is_an_error_and_no_kill():
    def save():
        rh.context().checkpoint.save(1, np.broadcast_to(0.0, 10**12))

    with rh.Session(cores=1, memory="100 TiB") as s, pytest.raises(rh.RhapsodyError, match="or for its /dev/shm"):
        s.submit(save).result()


def test_tasks_and_ranks_take_turns_where_memory_is_short():
    def save(mebibytes):
        here = rh.context()
        for step in range(4):
            time.sleep(0.05 * here.rank)
            here.checkpoint.save(step, np.zeros(mebibytes * MIB, "u1"))
        here.checkpoint.wait()
        return here.checkpoint.restore()[0]

    with rh.Session(cores=2, memory="100 MiB") as s:
        assert list(s.map(save, [29] * 4)) == [3] * 4
        assert s.submit(rh.Task(function=save, ranks=2), 14).result() == [3, 3]
        with pytest.raises(rh.RhapsodyError, match="too big for the memory"):
            s.submit(rh.Task(function=save, ranks=2), 29).result()


def test_a_step_that_one_rank_saves_twice_spoils_no_later_one(s):
    def save():
        here = rh.context()
        for step in [1, 2, 3] if here.rank else [1, 2, 2, 3]:
            here.checkpoint.save(step, None)
        here.checkpoint.wait()
        return here.checkpoint.restore()

    assert s.submit(rh.Task(function=save, ranks=2)).result() == [(3, None)] * 2


def test_a_wait_that_a_signal_has_interrupted_can_be_repeated(s):
    def save():
        here = rh.context()
        if here.rank == 0:
            here.checkpoint.save(1, None)
            signal.signal(signal.SIGALRM, signal.default_int_handler)
            signal.setitimer(signal.ITIMER_REAL, 0.1)
            with pytest.raises(KeyboardInterrupt):
                here.checkpoint.wait()
        here.comm.barrier()
        if here.rank == 1:
            time.sleep(0.1)
            here.checkpoint.save(1, None)
        here.checkpoint.wait()
        return here.checkpoint.restore()

    assert s.submit(rh.Task(function=save, ranks=2)).result() == [(1, None)] * 2


def test_a_child_goes_on_from_its_checkpoint_when_its_parent_runs_again(s):
    def child():
        if found := rh.context().checkpoint.restore():
            return found
        rh.context().checkpoint.save(500, "kept")
        hold("child")

    def parent():
        future = rh.context().submit(child)
        if rh.context().attempt == 1:
            threading.Thread(target=lambda: (started("child"), die())).start()
        return future.result()

    assert s.submit(rh.Task(function=parent, retries=1)).result() == (500, "kept")


def test_the_calls_of_a_chunk_get_no_checkpoint_to_share(s):
    with pytest.raises(rh.SpecError, match="without chunksize"):
        list(s.map(lambda _: rh.context().checkpoint.restore(), range(2), chunksize=2))


def test_misuse_is_refused(s):
    def misuse(how):
        checkpoint = rh.context().checkpoint

        class Interrupted:
            def __reduce__(self):
                signal.signal(signal.SIGALRM, lambda *_: checkpoint.save(2, None))
                signal.raise_signal(signal.SIGALRM)

        checkpoint.save(*{"swapped": ({}, 1), "negative": (-1, {}), "handler": (1, Interrupted())}[how])

    for how, cause in [("swapped", "takes a step"), ("negative", "from 0"), ("handler", "Let it set a flag")]:
        with pytest.raises(rh.RhapsodyError, match=cause):
            s.submit(misuse, how).result()


def stamped(step, rank):
    return {"u": rh.Shard(np.full(MIB // 2, step), rank * MIB // 2, MIB), "v": [np.full(MIB // 4, step)], "n": step}


def save_for_ever():
    """Checks what it restores, and notes each step whose save has returned on all ranks."""
    here = rh.context()
    acknowledged = max((int(path.name) for path in Path("saved").iterdir()), default=-1)
    step, state = here.checkpoint.restore() or (-1, stamped(-1, here.rank))
    steps = {step, state["n"], *np.unique(state["u"].array), *np.unique(state["v"][0]), *here.comm.allgather(step)}
    if steps != {step} or step < acknowledged:
        Path("torn").write_text(f"{steps}, after {acknowledged}")
    Path(f"pid{here.rank}.new").write_text(f"{here.attempt} {os.getpid()}")
    os.rename(f"pid{here.rank}.new", f"pid{here.rank}")
    while not here.comm.bcast(Path("enough").exists()):
        here.checkpoint.save(step := step + 1, stamped(step, here.rank))
        here.comm.barrier()
        Path(f"saved/{step}").touch()
    here.checkpoint.wait()
    return step


def kill_at_random(seed, kills, steps):
    rng, attempt = Random(seed), 1
    Path("saved").mkdir()
    with rh.Session("run", cores=2) as s:
        future = s.submit(rh.Task(function=save_for_ever, ranks=2, retries=kills))
        for _ in range(kills):
            noted = Path(f"pid{rng.randrange(2)}")
            until(lambda: noted.exists() and noted.read_text().startswith(f"{attempt} "))  # noqa: B023
            time.sleep(rng.uniform(0, 0.1))
            if rng.random() < 0.5:
                until(lambda: daemon_of("run")).kill()
                time.sleep(rng.uniform(0, 0.2))
            if rng.random() < 0.7:
                os.kill(int(noted.read_text().split()[1]), signal.SIGKILL)
                attempt += 1
        until(lambda: Path("pid0").read_text().startswith(f"{attempt} "))  # so no other attempt has failed
        Path("enough").touch()
        last, _ = future.result()
    assert not Path("torn").exists(), Path("torn").read_text()
    assert len(steps("run")) == 2 and steps("run")[-1].name == f"step-{last:08}"
    for folder in steps("run"):
        arrays = [array for path in folder.glob("*.safetensors") for array in load_file(path).values()]
        assert len(arrays) == 4 and {*np.unique(np.concatenate(arrays))} == {int(folder.name[5:])}


def test_kills_of_ranks_and_daemon_never_tear_a_state(steps):
    kill_at_random(seed=1, kills=10, steps=steps)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(2, 6))
def test_many_kills_never_tear_a_state(seed, steps):
    kill_at_random(seed, kills=100, steps=steps)


SCRIPT = """
import sys, rhapsody as rh
here = rh.context()
if found := here.checkpoint.restore():
    sys.exit(print(f"{here.rank}/{here.size} {here.attempt} {found}\\n", end=""))
here.checkpoint.save(1, here.rank)
here.checkpoint.wait()
sys.exit(1)
"""


def test_a_python_command_has_a_checkpoint_that_its_script_can_make_stale():
    def run(**fields):
        with rh.Session("run", cores=2) as s:
            future = s.submit(rh.Task(command=[sys.executable, "train.py"], **fields))
            return future.exception() or sorted(future.result().stdout.splitlines())

    Path("train.py").write_text(SCRIPT)
    assert run(ranks=2, retries=1) == ["0/2 2 (1, 0)", "1/2 2 (1, 1)"]
    assert run() == ["0/1 1 (1, 0)"]
    Path("train.py").write_text(SCRIPT + "# changed")
    assert run().returncode == 1


def test_only_one_process_of_a_command_gets_the_checkpoint(s):
    line = """for _ in 1 2; do "$1" -c 'import rhapsody; rhapsody.context().checkpoint.save(1, 0)' || exit; done"""
    with pytest.raises(rh.TaskFailed, match="another process of this task has used its checkpoint"):
        s.submit(rh.Task(shell=line), sys.executable).result()
