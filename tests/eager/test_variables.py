"""Variables: identity, order, atomicity and their use in functions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import outboard
from outboard import FailedPrecondition, InvalidArgument, TensorSpec
from servers import eventually

V = np.float32([1, 2, 3])
SCALAR = TensorSpec([])


def test_container_and_name_identify_a_variable_that_outlives_its_session(s, server, container):
    with outboard.connect(server.address) as first:
        first.variable("w", container=container, dtype="int32", shape=[None]).assign([1, 2])
    w = s.variable("w", container=container)
    assert (w.spec, w.numpy().tolist()) == (TensorSpec([None], "int32"), [1, 2])
    (info,) = s.variables(container)
    assert (info.name, info.spec) == ("w", TensorSpec([2], "int32"))
    with pytest.raises(FailedPrecondition, match="'w' in container 'elsewhere' has no value"):
        s.variable("w", container="elsewhere").numpy()
    w.delete()
    with pytest.raises(FailedPrecondition):
        w.numpy()
    w.assign([5])
    assert w.numpy().tolist() == [5]


def test_private_variables_are_separate_and_end_with_their_handles(s, server):
    eventually(lambda: len(server.status().sessions) == 1)
    before = server.status().bytes_in_use
    a, b = s.variable(value=V), s.variable(value=2 * V)
    assert_array_equal([a, b], [V, 2 * V])
    eventually(lambda: server.status().bytes_in_use == before + 2 * V.nbytes)
    del a
    eventually(lambda: server.status().bytes_in_use == before + V.nbytes)
    s.close()
    eventually(lambda: server.status().bytes_in_use == before)


def test_reads_are_snapshots_in_program_order(s):
    w, unrelated, p = s.variable(value=V), s.variable(value=V), s.pending("float32", [3])
    first = w.read()
    w.assign_add(p)
    second = w.read()
    w.assign(0 * V)
    third = w.read()
    assert_array_equal([first, unrelated], [V, V])
    assert s.variable("never assigned").spec == TensorSpec(None)
    p.attach(V)
    assert_array_equal([first, second, third], [V, 2 * V, 0 * V])


def test_a_waiting_reader_holds_up_nobody(s):
    w, p = s.variable(value=1.0), s.pending("float32", [])
    scaled = s.function(lambda x: x * w, SCALAR)
    waiting = scaled(p)
    w.assign(5)
    assert float(scaled(2)) == 10
    p.attach(2)
    assert float(waiting) == 2


def test_assignments_must_fit(s, container):
    w = s.variable("w", container=container, dtype="float32", shape=[None])
    w.assign_add(V)
    with pytest.raises(FailedPrecondition, match="no value"):
        s.sync()
    w.assign(V)
    for wrong in (np.zeros((1, 1), "float32"), np.zeros(3)):
        with pytest.raises(InvalidArgument, match="cannot take"):
            w.assign(wrong)
    earlier = w.read()
    w.assign_add(V[:1])
    with pytest.raises(InvalidArgument, match=r"holds float32\[3\].*float32\[1\]"):
        w.numpy()
    assert_array_equal([earlier, w], [V, V])
    s.variable("w", container=container, dtype="int32").assign([1])
    with pytest.raises(InvalidArgument, match=r"was made as float32\[\?\]"):
        s.sync()
    with pytest.raises(InvalidArgument, match="does not fit"):
        s.variable("w", container=container, dtype="float32", shape=[2]).numpy()


def test_a_failed_update_is_not_seen_by_earlier_reads_and_loses_nothing(s):
    w, slow, doomed = s.variable(value=1.0), s.pending("float32", []), s.pending("float32", [])
    w.assign_add(slow)
    earlier = w.read()
    w.assign(doomed)
    doomed.fail("lost")
    later, last = w.read(), w.read()
    slow.attach(1)
    with pytest.raises(outboard.Aborted, match="lost"):
        later.numpy()
    assert (float(earlier), float(last)) == (2, 2)


def test_updates_are_atomic_across_clients(s, server, container):
    total = s.variable("total", container=container, value=0)
    s.sync()

    def count(_):
        with outboard.connect(server.address) as session:
            mine = session.variable("total", container=container)
            twice = session.function(lambda: mine.assign(mine + 2))
            for _ in range(300):
                mine.assign_add(1)
                twice()

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(count, range(3)))
    assert int(total) == 3 * 300 * 3


def test_functions_read_and_assign_in_order(s):
    w, log = s.variable(value=1.0), s.variable(dtype="float32", shape=[None])

    def bump(x):
        before = w.read()
        w.assign_add(x)
        log.assign(s.run("Pack", [before, w]))
        return w

    inner = s.function(bump, SCALAR)
    outer = s.function(lambda x: inner(x) + inner(x) * 100, SCALAR)
    assert float(outer(1)) == 302
    w.assign(10)
    assert (float(inner(5)), float(w), log.numpy().tolist()) == (15, 15, [10, 15])


def test_a_function_whose_check_fails_assigns_nothing(s):
    w = s.variable(value=1.0)

    def update(x):
        w.assign_add(x)
        return s.run("CheckNumerics", w, message="weights")

    f = s.function(update, SCALAR)
    bad, good = f(np.nan), f(1)
    with pytest.raises(InvalidArgument, match="had NaN"):
        bad.numpy()
    assert (float(good), float(w)) == (2, 2)


def checked(s, value):
    return s.run("CheckNumerics", s.tensor(np.float32(value)), message="gradient")


@pytest.mark.parametrize("again", ["another failure", "the same failed tensor"])
def test_a_failed_update_is_reported_though_the_program_has_seen_its_message(s, again):
    total, bad = s.variable(value=V), checked(s, V * np.nan)
    total.assign_add(bad)
    with pytest.raises(InvalidArgument, match="gradient"):
        total.numpy()
    total.assign_add(checked(s, V * np.nan) if again == "another failure" else bad)
    with pytest.raises(InvalidArgument, match="gradient"):
        s.sync()
    assert_array_equal(total.numpy(), V)


def test_reading_one_of_two_like_failures_leaves_the_other_to_sync(s):
    first, second = s.variable(value=V), s.variable(value=V)
    for each in (first, second):
        each.assign_add(checked(s, V * np.nan))
    with pytest.raises(InvalidArgument):
        second.numpy()
    with pytest.raises(InvalidArgument) as raised:
        s.sync()
    assert not hasattr(raised.value, "__notes__")


def test_one_failure_that_reached_many_updates_is_raised_once(s):
    total, bad = s.variable(value=V), checked(s, V * np.nan)
    for _ in range(3):
        total.assign_add(bad := bad + 1)
    with pytest.raises(InvalidArgument):
        bad.numpy()
    s.sync()
    assert_array_equal(total.numpy(), V)
