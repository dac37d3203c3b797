"""What a client learns of its results while it runs ahead of the server's answers."""

from outboard import TensorSpec
from outboard.eager import shape_cache
from outboard.eager.shape_cache import ShapeCache, aval_of

ROW, COLUMN = TensorSpec([1, 3]), TensorSpec([3, 1])
TRANSPOSE, ADD = -1, -2


def result(results, operation, *inputs, follows_specs=True):
    key = (operation, *(aval.uid for aval in inputs))
    return (results.get(key) or results.add(key, inputs, 1, follows_specs))[0]


def chain(results, length):
    avals = [aval_of(ROW)]
    for _ in range(length):
        avals.append(result(results, TRANSPOSE, avals[-1]))
    return avals[1:]


def test_the_first_turn_of_a_loop_teaches_all_that_have_been_sent_since():
    avals = chain(results := ShapeCache(), 5000)
    results.learn(avals[0], COLUMN)
    assert avals[2].spec is None
    results.learn(avals[1], ROW)
    assert [aval.spec for aval in avals] == [COLUMN, ROW] * 2500
    assert result(results, TRANSPOSE, avals[-1]) is avals[0]


def test_answers_may_come_in_any_order():
    column, row = chain(results := ShapeCache(), 2)
    total = result(results, ADD, column, row)
    for aval, spec in (total, TensorSpec([3, 3])), (row, ROW), (column, COLUMN):
        results.learn(aval, spec)
    assert result(results, ADD, aval_of(COLUMN), aval_of(ROW)) is total
    assert result(results, ADD, aval_of(ROW), aval_of(ROW)).spec is None


def test_a_shape_that_a_value_decides_is_not_passed_on():
    results = ShapeCache()
    first = result(results, ADD, aval_of(ROW), follows_specs=False)
    second = result(results, TRANSPOSE, first)
    results.learn(first, ROW)
    results.learn(second, COLUMN)
    assert result(results, TRANSPOSE, first).spec == TensorSpec(None)
    assert result(results, TRANSPOSE, aval_of(ROW)).spec is None


def test_a_chain_that_is_never_answered_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(shape_cache, "MAX_AVALS", 30)
    chain(results := ShapeCache(), 1000)
    assert len(results._avals) <= 10 and len(results._waiting) <= 10
