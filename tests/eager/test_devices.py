"""Placement, custom devices and the parallel device."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import outboard
from outboard import GradientTape, InvalidArgument, TensorSpec

V = np.float32([1, 2, 3])


class Logging(outboard.CustomDevice):
    def __init__(self):
        self.log = []

    def execute(self, operation, inputs):
        self.log.append((operation.name, operation.attributes))
        plain = [x.value if x.device is self else x for x in inputs]
        return [self.wrap(result) for result in operation.run(plain)]

    def shape_of(self, value):
        self.log.append("shape")
        return value.shape

    def copy_off(self, tensor):
        return tensor.value


def test_ops_follow_their_first_input_unless_placed(four):
    a, b = four.tensor(V, device=1), four.tensor(V, device=2)
    w = four.variable(value=V, device=3)
    w.assign_add(a)
    with four.device(3):
        scoped = a + b
    results = [1 + b + a, four.run("Mul", a, b, device=0), scoped, w.read(), a.to(2)]
    assert [x.device for x in results] == [2, 0, 3, 3, 2]
    assert_array_equal(results, [1 + 2 * V, V * V, 2 * V, 2 * V, V])
    # A program refuses inputs on another device, so this shows where the server put them.
    negate = four.compile(
        """func.func @main(%a: tensor<3xf32>) -> tensor<3xf32> {
          %b = stablehlo.negate %a : tensor<3xf32>
          return %b : tensor<3xf32> }""",
        device=3,
    )
    assert_array_equal([negate(x)[0] for x in (scoped, w, a)], [-2 * V, -2 * V, -V])
    with pytest.raises(InvalidArgument, match=r"no device 4: the ids are \[0, 1, 2, 3\]"):
        four.tensor(V, device=4)


def test_a_custom_device_receives_its_ops_and_reports_shapes_lazily(s):
    device = s.register_device(Logging(), "log")
    y = s.run("Sum", s.run("Neg", s.tensor(V), device="log") + 1, axis=0)
    assert device.log == [("Neg", {}), ("AddV2", {}), ("Sum", {"axis": 0})]
    assert (y.shape, y.shape, device.log[3:]) == ((), (), ["shape"])
    assert (y.device, float(y), s.run("Neg", y, device=0).device) == (device, -3, 0)
    with pytest.raises(outboard.AlreadyExists):
        s.register_device(Logging(), "log")
    second = s.register_device(Logging(), "second")
    with pytest.raises(InvalidArgument, match="'log' and 'second'"):
        y + second.wrap(s.tensor(1.0))


def test_the_parallel_device_runs_each_op_on_every_component(four):
    both = four.parallel_device([1, 2])
    t = both.pack([four.tensor(V), 2 * V])
    parts = four.function(lambda x: x * 10, TensorSpec([3]))(t + t + 1).unpack()
    assert [part.device for part in parts] == [1, 2]
    assert_array_equal(parts, [20 * V + 10, 40 * V + 10])
    assert_array_equal(both.unpack(four.run("Fill", 7, dims=[1], device=both)), [[7], [7]])


def test_packing_and_shapes(four):
    both = four.parallel_device([0, 1])
    ragged = both.pack([np.zeros((2, 3)), np.zeros((4, 3))])
    assert ragged.shape == (None, 3)
    assert_array_equal(four.run("Shape", ragged).unpack(), [[2, 3], [4, 3]])
    mixed = both.pack([V, V[0]]) + 1
    with pytest.raises(InvalidArgument, match="differ in rank"):
        mixed.shape  # noqa: B018
    assert float(mixed.unpack()[1]) == 2
    with pytest.raises(InvalidArgument, match="2 components"):
        both.pack([V])
    with pytest.raises(InvalidArgument, match="float32, int32"):
        both.pack([V, [1]])


def test_nothing_is_copied_on_or_off_implicitly(four):
    both = four.parallel_device([0, 1])
    t = both.pack([V, V])
    for copy in (t.numpy, lambda: t + four.tensor(V), lambda: four.run("Neg", t, device=0)):
        with pytest.raises(InvalidArgument, match="implicitly"):
            copy()


def test_one_components_failure_is_its_own(four):
    both = four.parallel_device([0, 1])
    good, bad = (four.run("GatherV2", both.pack([V, V]), both.pack([0, 9])) + 1).unpack()
    with pytest.raises(InvalidArgument, match="= 9 is not in"):
        bad.numpy()
    assert float(good) == 2
    assert_array_equal((-both.pack([V, V])).unpack(), [-V, -V])


def test_data_parallel_gradients(four):
    both, w = four.parallel_device([0, 1]), four.variable(value=V)
    with GradientTape() as tape:
        shared = both.pack([w, w])
        first, second = four.run("Sum", shared * shared * both.pack([1.0, 10.0])).unpack()
        loss = first + second
    assert_array_equal(tape.gradient(loss, w), 22 * V)
