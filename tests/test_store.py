"""The store on one machine."""

import concurrent.futures as cf
import json
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import rhapsody as rh
from support import as_npy, controller_of, from_npy, http, is_gone, need, until

MIB = 1 << 20
LARGE = MIB // 8


@pytest.fixture(scope="module")
def web(shared_session):
    """Asks as a compiled code would."""
    task = rh.Task(shell="echo $RHAPSODY_STORE_URL $RHAPSODY_TOKEN")
    url, token = shared_session.submit(task).result().stdout.split()
    return lambda path, body=None, method=None, token=token, **more: http(f"{url}/{path}", token, body, method, **more)


def mapping_of(array):
    """The file that the array's memory belongs to."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= array.ctypes.data < end:
            return line.split()[5:]


def test_values_pass_between_the_script_tasks_and_ranks(s):
    def total():
        ctx = rh.context()
        ctx.store.put(f"part/{ctx.rank}", ctx.store.get("field")[ctx.rank :: 2].sum())

    ranks = s.submit(rh.Task(function=total, ranks=2))
    s.store.put("field", np.arange(LARGE))
    assert s.store.get("part/0") + s.store.get("part/1") == np.arange(LARGE).sum()
    ranks.result()
    assert s.submit(lambda store: store.get("field")[7], s.store).result() == 7


@settings(max_examples=150, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    arrays.arrays(arrays.nested_dtypes(max_leaves=3), arrays.array_shapes(min_dims=0, min_side=0)), st.integers(0, 3)
)
def test_any_array_comes_back_as_it_was(s, array, view):
    array = [array, array.T, array[::2] if array.ndim else array, np.broadcast_to(array, (300, *array.shape))][view]
    s.store.put("any", array)
    back = s.store.get("any")
    assert (back.dtype, back.shape, back.tobytes()) == (array.dtype, array.shape, array.tobytes())


@pytest.mark.parametrize(
    "value", [None, b"", b"x" * MIB, "ü", bytearray(3), {"a": [1.5]}, np.float32(2), 1 << 99], ids=type
)
def test_other_values_keep_their_type(s, value):
    s.store.put("ключ/../ a", value)
    back = s.store.get("ключ/../ a")
    assert back == value and type(back) is type(value)


def test_arrays_of_objects_and_subclasses_stay_what_they_are(s):
    s.store.put("odd", [np.array([{}, None]), np.ma.array([1, 2], mask=[0, 1])])
    objects, masked = s.store.get("odd")
    assert objects.tolist() == [{}, None] and masked.tolist() == [1, None]


@pytest.mark.parametrize("wrap", [lambda array: array, lambda array: {"x": array}], ids=["alone", "in a dict"])
def test_a_large_array_is_shared_and_never_changes_under_its_reader(s, wrap):
    def read():
        value = s.store.get("held")
        return value["x"] if isinstance(value, dict) else value

    s.store.put("held", wrap(source := np.ones(LARGE)))
    source[:] = 5
    first, second = read(), read()[10:]
    assert mapping_of(first) == mapping_of(second) and "/values/" in mapping_of(first)[0]
    with pytest.raises(ValueError, match="read-only"):
        first[0] = 2
    del first
    for turn in range(6):
        s.store.put("held", wrap(np.full(LARGE, 9.0 + turn)))
        assert read()[-1] == 9 + turn
        s.store.delete("held")
    assert (second == 1).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_reader_keeps_its_array_too(s):
    def child():
        s.store.get("overwritten", timeout=60)
        s.store.put("verdict", bool((held[0] == 1).all()))

    s.store.put("forked", np.ones(LARGE))
    held = [s.store.get("forked")]
    (process := multiprocessing.get_context("fork").Process(target=child)).start()
    held.clear()
    for _ in range(4):
        s.store.put("forked", np.zeros(LARGE))
    s.store.put("overwritten", True)
    assert s.store.get("verdict", timeout=60) is True
    process.join()


def test_readers_never_see_a_value_that_is_half_written(s):
    def read():
        seen = set()
        while (array := rh.context().store.get("torn"))[0] >= 0:
            seen.add(len(np.unique(array)))
            rh.context().store.put("reading", True)
        return seen

    s.store.put("torn", np.zeros(LARGE // 4))
    reader = s.submit(read)
    s.store.get("reading")
    for turn in [*range(1500), -1]:
        s.store.put("torn", np.full(LARGE // 4, float(turn)))
    assert reader.result() == {1}


def test_get_waits_for_a_key_or_times_out_and_threads_do_not_block_each_other(s):
    with cf.ThreadPoolExecutor() as threads:
        waiters = [threads.submit(s.store.get, f"later{number}") for number in range(3)]
        with pytest.raises(TimeoutError, match=r"'later0'.*0\.05 s"):
            s.store.get("later0", timeout=0.05)
        for number in range(3):
            s.store.put(f"later{number}", number)
        assert [waiter.result() for waiter in waiters] == [0, 1, 2]
    for _ in range(2):
        s.store.delete("later0")
    with pytest.raises(TimeoutError):
        s.store.get("later0", timeout=0)


@pytest.mark.parametrize("key", ["", 5, b"k", "a\nb", "\ud800", "k" * 1025])
def test_a_bad_key_is_refused(s, key):
    with pytest.raises(rh.SpecError, match="a key is"):
        s.store.put(key, 1)


def test_compiled_codes_reach_it_over_http(s, web):
    for array in (np.arange(6.0).reshape(2, 3), np.asfortranarray(np.arange(LARGE).reshape(8, -1))):
        assert web("a%20b/c", as_npy(array), "PUT")[0] == 204
        assert np.array_equal(s.store.get("a b/c"), array)
        s.store.put("back", array.T)
        assert np.array_equal(from_npy(web("back")[1]), array.T)
    assert web("raw", b"\0\xff", "PUT")[0] == 204 and s.store.get("raw") == b"\0\xff" == web("raw")[1]
    assert web("raw", method="DELETE")[0] == 204 and web("raw")[0] == 404
    with cf.ThreadPoolExecutor() as threads:
        waiter = threads.submit(web, "soon?wait=60")
        s.store.put("soon", b"now")
        assert waiter.result() == (200, b"now")


def test_bad_requests_name_their_cause_and_change_nothing(s, web):
    s.store.put("kept", {"a": 1})
    for reply, status, cause in [
        (web("kept", token=None), 401, "token"),
        (web("kept", b"x", "PUT", token="guess"), 401, "token"),
        (web("kept", as_npy(np.ones(LARGE))[:-1], "PUT"), 400, "announces"),
        (web("kept", as_npy(np.array([None])), "PUT"), 400, "plain data"),
        (web("kept", b"1 2 3", "PUT", Content_Type="application/x-npy"), 400, "header"),
        (web("kept?wait=soon"), 400, "seconds"),
        (web(""), 400, "a key is"),
        (web("kept"), 406, "Python object"),
    ]:
        assert reply[0] == status and cause in json.loads(reply[1])["error"]["message"]
    assert s.store.get("kept") == {"a": 1}


def test_it_says_when_it_is_full_and_loses_nothing():
    with rh.Session(cores=1, store_memory="3.5 MiB") as s:
        for key in "abc":
            s.store.put(key, np.ones(LARGE))
        with pytest.raises(rh.RhapsodyError, match=r"'a': the store is full on .* of 3\.5 MiB .*store_memory"):
            s.store.put("a", np.zeros(LARGE))
        held = s.store.get("a")
        s.store.delete("a")
        with pytest.raises(rh.RhapsodyError, match="readers still hold"):
            s.store.put("d", np.ones(LARGE))
        assert held.all()
        del held
        s.store.put("d", np.ones(LARGE))
        with pytest.raises(rh.RhapsodyError, match="full"):
            for number in range(100):
                s.store.put(str(number), bytes(10_000))
        folder = Path(mapping_of(s.store.get("d"))[0]).parent
    assert not folder.exists()
    with pytest.raises(rh.RhapsodyError, match="ended"):
        s.store.get("d")


def test_values_that_died_with_the_daemon_fail_at_once(s):
    s.store.put("small", 1)
    s.store.put("large", np.ones(LARGE))
    held = s.store.get("large")
    (daemon,) = [child for child in controller_of(s.run_dir).children() if "StoreDaemon" in " ".join(child.cmdline())]
    daemon.kill()
    until(lambda: is_gone(daemon.pid))
    for key in ("small", "large"):
        with pytest.raises(rh.RhapsodyError, match="lost"):
            s.store.get(key)
        s.store.put(key, np.zeros(LARGE))
        assert not s.store.get(key).any()
    assert held.all()


def test_values_of_changing_sizes_are_whole_in_memory_that_is_used_again(s):
    chance = np.random.default_rng(0)
    for size in chance.choice([70_000, 70_001, 100_000, 130_000, 139_000], 200):
        s.store.put("changing", value := chance.bytes(size))
        assert s.store.get("changing") == value


def test_reading_keeps_no_descriptors(s):
    s.store.put("many", np.ones(LARGE))
    before = psutil.Process().num_fds()
    held = [s.store.get("many") for _ in range(200)]
    assert psutil.Process().num_fds() <= before and len(held) == 200


def test_a_parent_that_waits_on_the_store_lends_its_cores_to_the_child_that_puts(s):
    def parent():
        rh.context().submit(lambda: rh.context().store.put("from the child", 3))
        return rh.context().store.get("from the child")

    assert s.submit(rh.Task(function=parent, cores=2)).result() == 3


def test_a_long_wait_is_explained_and_is_a_deadlock_only_once_the_script_leaves():
    with pytest.raises(rh.TaskFailed, match="'never' in the store is a deadlock") as caught, rh.Session(cores=2) as s:
        served, _ = (s.submit(lambda key: rh.context().store.get(key), key) for key in ("late", "never"))
        until(lambda: "'late'" in served.why())
        s.store.put("late", os.getpid())
    assert caught.value.reason == "deadlock" and served.result() == os.getpid()


def test_a_task_that_used_the_store_does_not_replay():
    put = "import sys, support; support.http(sys.argv[1] + '/k', sys.argv[2], b'v', 'PUT')"
    over_http = rh.Task(
        shell='"$1" -c "$2" $RHAPSODY_STORE_URL $RHAPSODY_TOKEN', env={"PYTHONPATH": str(Path(__file__).parent)}
    )
    for _ in range(2):
        with rh.Session("run", cores=1) as s:
            futures = [s.submit(lambda: rh.context().store.put("f", 1)), s.submit(over_http, sys.executable, put)]
            plain = s.submit(rh.Task(command=["true"]))
            assert (s.store.get("f", timeout=60), s.store.get("k", timeout=60)) == (1, b"v")
    assert plain.replayed and all("store" in future.why() for future in futures)


def test_nor_does_one_whose_subprocess_did():
    def read_in_a_fork(store):
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return pool.apply(store.get, ["k"])

    for value in "ab":
        with rh.Session("run", cores=1) as s:
            s.store.put("k", value)
            assert s.submit(read_in_a_fork, s.store).result() == value


def test_a_task_that_has_ended_holds_no_array():
    def fail():
        array = rh.context().store.get("a")
        raise ValueError(array[0])

    with rh.Session(cores=1, store_memory="1.5 MiB") as s:
        for _ in range(2):
            s.store.put("a", np.ones(LARGE))
            assert isinstance(s.submit(fail).exception(), ValueError)
            s.store.delete("a")


def test_a_wait_for_a_subprocess_is_no_deadlock():
    def wrapper():
        put = 'sleep 5.5; curl -sS -H "Authorization: Bearer $RHAPSODY_TOKEN" -d done "$RHAPSODY_STORE_URL/k"'
        with subprocess.Popen(put, shell=True):
            return rh.context().store.get("k")

    need("curl")
    with rh.Session(cores=1) as s:
        task = s.submit(wrapper)
    assert task.result() == b"done"


def test_a_wait_ends_with_the_jobs_time_so_that_its_task_can_save(script):
    text = """
        import os, signal, rhapsody as rh

        def solver():
            assert not rh.context().stopping
            rh.context().store.put("up", 1)
            try:
                rh.context().store.get("advice")
            except rh.TaskFailed as error:
                open(error.reason, "w").close()

        with rh.Session("run", cores=1) as s:
            s.submit(solver)
            s.store.get("up")
            os.kill(os.getpid(), signal.SIGTERM)
            s.store.get("never")
    """
    said = script(text, code=75).stderr
    assert Path("walltime").exists() and "1 unfinished" in said and "raised" not in said


def test_readers_do_not_share_a_type_whose_fields_can_be_renamed(s):
    s.store.put("fields", np.zeros(2, "f8,i4"))
    s.store.get("fields").dtype.names = ("p", "q")
    assert s.store.get("fields").dtype.names == ("f0", "f1")


def test_a_task_that_refers_to_the_session_is_told_what_to_use(s):
    with pytest.raises(rh.SpecError, match=r"rh\.context\(\)"):
        s.submit(lambda: s.store.get("k"))
