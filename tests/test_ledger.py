"""Grants, as the tasks themselves see them."""

import os
import sys
import time

import pytest

import rhapsody as rh
from support import double_bookings, need_two_cores


def span(seconds):
    start = time.time()
    time.sleep(seconds)
    return rh.context().node, sorted(os.sched_getaffinity(0)), start, time.time()


def masks(seconds=0):
    _, _, start, end = span(seconds)
    names = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
    return *map(os.environ.get, names), start, end


def test_no_core_has_two_holders_whatever_the_mix(s):
    need_two_cores()
    report = (
        "import os, time; t = time.time(); time.sleep(0.02); print((0, [*os.sched_getaffinity(0)], t, time.time()))"
    )
    command = rh.Task(command=[sys.executable, "-S", "-c", report])
    kinds = [
        (rh.Task(function=span), 0.01),
        (rh.Task(function=span, cores=2), 0.01),
        (rh.Task(function=span, ranks=2), 0.01),
        (rh.Task(function=span, ranks=1), 0.01),
        (command,),
        (command.options(ranks=2),),
    ]
    spans = []
    for future in [s.submit(*kinds[number * 7 % 11 % 6]) for number in range(66)]:
        result = future.result()
        if isinstance(result, rh.Completed):
            result = [eval(line) for line in result.stdout.replace(")(", ")\n(").split("\n") if line]
        spans += [("here", *rest) for _, *rest in (result if isinstance(result, list) else [result])]
    assert {len(cpus) for _, cpus, _, _ in spans} >= {1, 2} and len(spans) > 66
    assert double_bookings(spans) == []


def test_thread_counts_follow_the_grant_unless_the_task_sets_them(s):
    look = rh.Task(function=os.getenv)
    assert s.submit(look, "OMP_NUM_THREADS").result() == "1"
    assert s.submit(look.options(cores=2), "OPENBLAS_NUM_THREADS").result() == "2"
    assert s.submit(look.options(env={"OMP_NUM_THREADS": 8}), "OMP_NUM_THREADS").result() == "8"
    assert s.submit(rh.Task(shell="echo $MKL_NUM_THREADS", cores=2)).result().stdout == "2\n"


def test_a_task_that_widens_its_own_grant_does_not_widen_the_next(s):
    need_two_cores()

    def widen(cpus):
        seen = len(os.sched_getaffinity(0)), os.environ["OMP_NUM_THREADS"]
        os.sched_setaffinity(0, cpus)
        os.environ["OMP_NUM_THREADS"] = "64"
        return seen

    first = s.submit(widen, os.sched_getaffinity(0)).result()
    assert first[1] == "1" and {s.submit(widen, os.sched_getaffinity(0)).result() for _ in range(4)} == {first}


def test_the_allocation_follows_this_processs_affinity(script):
    done = script("""
        import os
        import rhapsody as rh

        last = max(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {last})
        with rh.Session() as s:
            masks = [s.submit(os.sched_getaffinity, 0) for _ in range(3)]
            print([node.cores for node in s.allocation.nodes], all(mask.result() == {last} for mask in masks))
    """)
    assert done.stdout == "[1] True\n"


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"cores": 9}, "asks for 9 cores, but the allocation has 2 cores"),
        ({"gpus": 1}, "the allocation has 0 GPUs"),
        ({"ranks": 3}, "room for 2 such ranks"),
        ({"ranks": 2, "ranks_per_node": 1}, "on 1 node"),
        ({"memory": "999 TiB"}, "999 TiB, but the allocation has"),
    ],
)
def test_what_can_never_fit_is_refused_at_submit(fields, message):
    with rh.Session(cores=2, gpus=0) as session, pytest.raises(rh.SpecError, match=message):
        session.submit(rh.Task(command="true", **fields))


def test_each_gpu_has_one_holder_and_other_tasks_see_none():
    with rh.Session(cores=4, gpus=2) as session:
        ones = [session.submit(rh.Task(function=masks, gpus=1), 0.05) for _ in range(8)]
        ranks = session.submit(rh.Task(function=masks, ranks=2, gpus=1))
        assert session.submit(masks).result()[0] == ""
        assert session.submit(rh.Task(shell="echo $CUDA_VISIBLE_DEVICES", gpus=2)).result().stdout == "0,1\n"
    seen = [future.result() for future in ones] + ranks.result()
    assert [mask for mask, *_ in ranks.result()] == ["0", "1"]
    assert double_bookings([("", [mask], start, end) for mask, _, _, start, end in seen]) == []


def test_an_inherited_amd_mask_selects_and_the_others_count_within_it(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("ROCR_VISIBLE_DEVICES", "4,5")
    with rh.Session(cores=2) as session:
        ranks = session.submit(rh.Task(function=masks, ranks=2, gpus=1)).result()
    assert [rank[:3] for rank in ranks] == [("0", "4", "0"), ("0", "5", "0")]


def test_memory_is_accounted():
    with rh.Session(cores=2, memory="1 GiB") as session:
        futures = [session.submit(rh.Task(function=span, memory="600M"), 0.1) for _ in range(3)]
    assert double_bookings([("", [0], *future.result()[2:]) for future in futures]) == []


def test_above_256_cores_the_controller_keeps_two():
    for stated, offered in ((256, 256), (257, 255)):
        with rh.Session(cores=stated) as session:
            assert session.allocation.nodes[0].cores == offered
