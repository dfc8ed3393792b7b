"""What a state may hold, and what its file looks like to other tools."""

import threading
from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

import rhapsody as rh
from rhapsody.checkpoint import tiling
from rhapsody.checkpoint.decoding import Loaded
from rhapsody.checkpoint.encoding import Encoded
from rhapsody.messages.checkpoints import Found
from support import need_torch


def image_of(state):
    encoded = Encoded(state)
    encoded.write(image := np.empty(encoded.size, np.uint8))
    return image


def reader(image, reads=None):
    def read(ranges):
        if reads is not None:
            reads.extend(end - start for start, end in ranges)
        return [image[start:end].copy() for start, end in ranges]

    return read


def round_trip(state):
    return Loaded(Found(0, 0, {}, None), {0: reader(image_of(state))}).state()


def resharded(states, ranks, reads=None):
    layout = [Encoded(state).blocks for state in states]
    assert tiling.flaw_of(layout) == ""
    readers = {rank: reader(image_of(state), reads) for rank, state in enumerate(states)}
    cuts = tiling.cuts_for(layout, tiling.split_axes(layout, {}), ranks)
    return [Loaded(Found(0, 0, {}, theirs), readers).state() for theirs in cuts]


ARRAYS = [
    np.arange(24.0).reshape(2, 3, 4)[:, ::2, ::-1],
    np.asfortranarray(np.arange(6, dtype="i2").reshape(2, 3)),
    np.array(3.5, "f4"),
    np.zeros((0, 3)),
    np.array([True, False, True]),
    np.array([1 + 2j, np.nan]),
    np.arange(3, dtype=">i4"),
    np.array(["2026-01-01"], "M8[D]"),
    np.array(["é", "abc"]),
    np.ones(2, np.dtype([("id", "u1"), ("at", "f8", (3,)), ("inner", [("x", "i2")])], align=True)),
    np.broadcast_to(np.float16(2), (3, 2)),
    np.array([{}, 1], object),
    np.ones(2, [("a", "i1"), ("b", "f8")])[["b", "a"]],
]


@pytest.mark.parametrize("array", ARRAYS, ids=lambda array: str(array.dtype)[:12])
def test_an_array_comes_back_with_its_type_shape_and_bits(array):
    back = round_trip([np.zeros(1, "u1"), array])[1]
    assert (back.dtype, back.shape, back.flags.writeable) == (array.dtype, array.shape, True)
    assert repr(back.tolist()) == repr(array.tolist()) and np.isfortran(back) == np.isfortran(array)


def test_a_state_that_several_threads_copy_is_whole():
    state = [np.arange(size, dtype="i4") for size in (9_000_001, 5, 1_000_003)]
    assert all(map(np.array_equal, round_trip(state), state))


def test_small_objects_and_containers_come_back_as_they_were():
    point = namedtuple("point", "x y")
    state = {
        "plain": [None, True, 1, -0.0, 0.1, "é\n", "\udcff", b"\0", 2**200, float("inf"), np.float32(2), (), [], {}],
        "keys": {0: "a", "0": "b", (1, 2): "c", None: np.ones(1).tolist()},
        "mixed": ({"a": 1}, [2, (3,)], point(1, 2), {1, 2}),
        "ordered": OrderedDict(b=1, a=2),
    }
    assert repr(round_trip(state)) == repr(state)
    generator = np.random.default_rng(1)
    assert round_trip(generator).random() == generator.random()


def test_arrays_whose_names_would_clash_stay_apart():
    state = {"a/b": np.ones(1), "a": {"b": np.zeros(1)}, "__metadata__": np.full(1, 2), 1: np.ones(2), "1": np.ones(3)}
    assert repr(round_trip(state)) == repr(state)
    assert len(safetensors.numpy.load(image_of(state).tobytes())) == 6  # and the pickled keys


def test_safetensors_reads_a_part_by_the_paths_in_the_state():
    state = {"model": {"w": np.arange(6.0).reshape(2, 3), "b": np.ones(3, "i1")}, "z": [np.array([1 + 2j])], "n": 3}
    read = safetensors.numpy.load(image_of(state).tobytes())
    assert {name: array.tolist() for name, array in read.items()} == {
        "model/w": [[0, 1, 2], [3, 4, 5]],
        "model/b": [1, 1, 1],
        "z/0": [[1, 2]],
    }


def test_torch_tensors_models_and_optimizers_come_back():
    need_torch()
    import safetensors.torch
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    tensors = [
        torch.randn(3, 5).to(torch.bfloat16).T,
        torch.randn(2, dtype=torch.complex64).conj(),
        torch.arange(10)[3::20],
        torch.tensor(True),
        torch.empty(0, 2),
        torch.ones(2, requires_grad=True),
        model[0].weight,
        torch.eye(2).to_sparse(),
    ]
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "tensors": tensors}
    back = round_trip(state)
    assert repr(back) == repr(state) and back["model"]._metadata == state["model"]._metadata
    model.load_state_dict(back["model"])
    optimizer.load_state_dict(back["optimizer"])
    assert torch.equal(safetensors.torch.load(image_of(state).tobytes())["tensors/0"], tensors[0])
    whole = torch.randn(5, 2).to(torch.bfloat16)
    (one,) = resharded([rh.Shard(whole[:2], 0, 5), rh.Shard(whole[2:], 2, 5)], 1)
    assert torch.equal(one.array, whole)


@dataclass
class Holder:
    shard: rh.Shard


def test_what_cannot_be_saved_is_named():
    with pytest.raises(rh.SpecError, match=r"state\['a'\]\[1\] cannot be pickled"):
        Encoded({"a": [{}, threading.Lock()]})
    (endless := []).append(endless)
    with pytest.raises(rh.SpecError, match="contains itself"):
        Encoded(endless)
    with pytest.raises(rh.SpecError, match="has a Shard inside a Holder"):
        Encoded(Holder(rh.Shard(np.ones(1), 0, 1)))
    with pytest.raises(rh.SpecError, match="dense array of plain data"):
        Encoded(rh.Shard(np.array([{}]), 0, 1))


@pytest.mark.parametrize(
    ("array", "offset", "shape", "cause"),
    [
        ([1], 0, 1, "takes a NumPy array"),
        (np.ones((2, 2)), (0,), (4, 2), "offset takes a whole number for each of its 2 axes"),
        (np.ones(2), 0.0, 4, "offset takes a whole number"),
        (np.ones(2), 3, 4, "does not lie within"),
        (np.ones(2), -1, 4, "does not lie within"),
    ],
)
def test_a_malformed_shard_is_refused(array, offset, shape, cause):
    with pytest.raises(rh.SpecError, match=cause):
        rh.Shard(array, offset, shape)


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"u": rh.Shard(np.ones(3), 1, 4)}, "overlap: ranks 0 and 1 both hold index (1,)"),
        ({"u": rh.Shard(np.ones(2), 1, 4)}, "overlap"),
        ({"u": rh.Shard(np.ones(1), 3, 4)}, "leave a gap: they hold 3 of the 4 elements"),
        ({"u": rh.Shard(np.ones(2), 2, 5)}, "disagree"),
        ({"u": rh.Shard(np.ones(2, "f4"), 2, 4)}, "disagree"),
        ({"u": np.ones(2)}, "is a Shard on rank 0 and not on rank 1"),
    ],
)
def test_shards_must_cover_their_array_once(second, cause):
    assert cause in tiling.flaw_of([Encoded({"u": rh.Shard(np.ones(2), 0, 4)}).blocks, Encoded(second).blocks])


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(st.data(), st.lists(st.integers(1, 7), min_size=1, max_size=3), st.integers(1, 9))
def test_any_grid_of_blocks_is_the_same_array_at_any_size(data, shape, ranks):
    whole = np.arange(np.prod(shape), dtype="f4").reshape(shape)
    edges = [[0, *sorted(data.draw(st.lists(st.integers(0, side), max_size=2))), side] for side in shape]
    boxes = data.draw(st.permutations(list(product(*(pairwise(cuts) for cuts in edges)))))
    states = [
        {"u": rh.Shard(whole[tuple(slice(*side) for side in box)], [start for start, _ in box], shape), "rank": rank}
        for rank, box in enumerate(boxes)
    ]
    axis = tiling.split_axes([Encoded(state).blocks for state in states], {})["u"]
    if split := [number for number, cuts in enumerate(edges) if len(set(cuts)) > 2]:
        assert axis == split[0]
    start = 0
    for state, expected in zip(resharded(states, ranks), np.array_split(whole, ranks, axis), strict=True):
        shard = state["u"]
        assert np.array_equal(shard.array, expected) and shard.array.dtype == whole.dtype and state["rank"] == 0
        assert shard.shape == whole.shape and shard.offset[axis] == sum(shard.offset) == start
        start += expected.shape[axis]


def test_the_ranks_together_read_each_byte_of_a_shard_once():
    whole, reads = np.zeros((1000, 128)), []
    resharded([rh.Shard(whole[start:end], start, 1000) for start, end in pairwise([0, 100, 450, 500, 1000])], 6, reads)
    assert whole.nbytes < sum(reads) < 1.02 * whole.nbytes
