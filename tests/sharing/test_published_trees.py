"""A published tree keeps its bits and its keys, and a template must agree with it."""

import collections
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import _jax

import outboard
from outboard.publishing import requests
from remote_jax import using

WIDE = {
    "step": np.int64(2**40 + 5),
    "seeds": np.array([2**64 - 1], np.uint64),
    "loss": np.float64(0.1),
    "big-endian": np.array([1e300], ">f8"),
    "phases": np.array([0.1 + 0.2j]),
    "python": [2**70, 0.1, 0.1 + 0.2j],
}
ONE, TWO = np.float32(1), np.float32(2)
Pair = collections.namedtuple("Pair", "a b")


@pytest.fixture(scope="module")
def s(server):
    with using(server), outboard.connect(server.address) as session:
        yield session
        session.unpublish("tree")


@pytest.fixture(params=["jax", "ops"])
def publish(request, s):
    return lambda tree: (outboard if request.param == "jax" else s).publish("tree", tree)


def test_64_bit_values_are_stored_whole(publish, s):
    publish(WIDE)
    with jax.enable_x64(True):
        through_jax = outboard.attach("tree")
    for attached in (through_jax, s.attach("tree")):
        for actual, expected in zip(*map(jax.tree.leaves, (attached, WIDE)), strict=True):
            assert np.asarray(actual).tolist() == np.asarray(expected).tolist()
    assert outboard.attach("tree", like=WIDE)["loss"].dtype == np.float32


def test_64_bit_jax_arrays_and_weak_types_are_kept(s):
    local = _jax.get_tfrt_cpu_client(asynchronous=False).devices()[0]
    with jax.enable_x64(True):
        arrays = [jax.device_put(np.int64(2**40), local), jnp.asarray(0.1), 1j]
    outboard.publish("tree", arrays)
    assert [each.numpy() for each in s.attach("tree")] == [2**40, 0.1, 1j]
    narrowed = [(each.dtype, each.weak_type) for each in outboard.attach("tree")]
    assert narrowed == [("int32", False), ("float32", True), ("complex64", True)]
    with pytest.raises(outboard.InvalidArgument, match="at 'names' cannot be published"):
        outboard.publish("tree", {"names": np.array(["a"])})


@pytest.mark.parametrize(
    ("stored", "like", "complaint"),
    [
        (ONE, jax.ShapeDtypeStruct((), jnp.bfloat16), "dtype float32 at 'w'.*bfloat16"),
        (ONE, np.int32(0), "dtype float32 at 'w'.*int32"),
        (np.int64(1), np.uint64(0), "dtype int32 at 'w'.*uint64"),
        (np.uint32(1), jax.eval_shape(jax.random.key, 0), "dtype uint32 at 'w'.*key"),
        (1.5, np.int32(0), "number 1.5 at 'w'.*int32"),
        (1, np.zeros(2), r"shape \(\) at 'w'.*\(2,\)"),
        (None, ONE, "NoneType at 'w'"),
    ],
)
def test_a_template_of_another_type_is_refused(publish, stored, like, complaint):
    publish({"w": stored})
    with pytest.raises(outboard.InvalidArgument, match=complaint):
        outboard.attach("tree", like={"w": like})


def test_a_template_fits_as_jax_would_see_it(s):
    def init():
        return {"step": 7, "w": np.ones(2), "key": jax.random.key(1), "rate": 0.5}

    outboard.publish("tree", init())
    for like in (init(), jax.eval_shape(init), dict.fromkeys(init(), 0)):
        attached = outboard.attach("tree", like=like)
        assert (attached["step"], attached["w"].tolist(), attached["rate"]) == (7, [1, 1], 0.5)
    with jax.enable_x64(True), pytest.raises(outboard.InvalidArgument, match=r"float64.*float32"):
        outboard.attach("tree", like=init() | {"w": np.ones(2, "f4")})


@pytest.mark.parametrize(
    ("stored", "like"),
    [
        *(({1: ONE}, {key: 0}) for key in ("1", True, 1.0)),
        ({"1": ONE}, {1: 0}),
        ({(1, 2): ONE}, {(True, 2): 0}),
        ({None: ONE}, {"None": 0}),
        ({1: ONE, "1": TWO}, {1: 0}),
        ([ONE], {0: 0}),
        ([ONE], {"0": 0}),
        ({0: ONE}, [0]),
        ({"a/b": ONE}, {"a": {"b": 0}}),
        ({1: ONE}, collections.OrderedDict({"1": 0})),
    ],
    ids=str,
)
def test_keys_that_print_alike_do_not_match(publish, stored, like):
    publish(stored)
    with pytest.raises(outboard.InvalidArgument, match="but `like` has"):
        outboard.attach("tree", like=like)


def test_keys_that_print_alike_keep_their_own_values(publish, s):
    keys = [1, "1", "a/b", "a/b~2", "w#1", "w#0", "", "value", "x" * 1000, "x" * 1001, "\udc80"]
    tree = {key: np.float32(number) for number, key in enumerate(keys)}
    tree |= {"a": {"b": np.float32(-1)}, "w": np.float32(-2)}
    publish(tree)
    like = dict(reversed(tree.items()))
    for attached in (s.attach("tree"), outboard.attach("tree"), outboard.attach("tree", like=like)):
        assert [float(attached[key]) for key in keys] == list(range(len(keys)))
        assert (float(attached["a"]["b"]), float(attached["w"])) == (-1, -2)


def test_a_registered_class_keeps_the_types_of_its_keys(s):
    outboard.publish("tree", collections.OrderedDict({1: ONE, "1": TWO}))
    attached = outboard.attach("tree", like=collections.OrderedDict({"1": 0, 1: 0}))
    assert dict(attached) == {1: 1, "1": 2}
    assert {key: float(value) for key, value in s.attach("tree").items()} == {1: 1, "1": 2}
    with pytest.raises(outboard.InvalidArgument, match="but `like` has"):
        outboard.attach("tree", like={True: 0, "1": 0})


def test_names_and_places_match_across_classes(s):
    outboard.publish("tree", {"b": (TWO,), "a": {np.int64(3): ONE}})
    assert outboard.attach("tree", like=Pair({3: 0}, [0])) == Pair({3: 1}, [2])


def test_a_class_that_was_stored_with_labels_alone_still_attaches(s):
    values = [{"kind": "value", "value": number} for number in (10, 20)]
    node = {"kind": "custom", "type": ["gone", "Class"], "labels": ["7", "w"], "children": values}
    requests.publish(s._stream, "tree", {}, json.dumps({"format": 1, "tree": node}), False, False)
    assert outboard.attach("tree", like=collections.OrderedDict(w=0) | {7: 0}) == {7: 10, "w": 20}
    assert s.attach("tree") == {"7": 10, "w": 20}
    node["labels"] = ["7", "7"]
    requests.publish(s._stream, "tree", {}, json.dumps({"format": 1, "tree": node}), False, False)
    with pytest.raises(outboard.InvalidArgument, match="which repeat"):
        outboard.attach("tree", like={7: 0, "7": 0})
    with pytest.raises(outboard.FailedPrecondition, match="cannot tell apart"):
        s.attach("tree")
