"""The tensor store's rules, with strings for buffers."""

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from outboard_proto import errors
from outboard_proto.shapes import TensorSpec
from outboard_server.store import Job, TensorStore
from outboard_server.tensors import FAILED, PENDING, READY, RELEASED, UNKNOWN, Memory, tensor_type

MEMORY = Memory(0, 0, "device", on_device=True, pool=0)


class CountingStore(TensorStore):
    def __init__(self):
        self.own_bytes, self.held = [0, 0], []
        super().__init__(self.own_bytes, self.held.append, self.held.remove)

    @property
    def device_bytes(self):
        return self.own_bytes[0]


def typed(shape, dtype="float32"):
    return tensor_type(TensorSpec(shape, dtype), MEMORY)


SCALAR = typed([])


def compute(store, output, *inputs, declared=UNKNOWN, after=None):
    def start(job):
        store.finish(job, [SCALAR], [f"f({','.join(tensor.buffer for tensor in job.inputs)})"])

    job = Job(store.lookup(inputs), store.declare([output], [declared]), start, after=after)
    store.submit(job)
    return job


def get(store, id):
    return store.lookup([id])[0]


@pytest.fixture
def store():
    store = CountingStore()
    yield store
    store.clear()
    assert (store.device_bytes, len(store)) == (0, 0)


def test_a_tensor_made_from_a_buffer_takes_its_type(store):
    store.adopt([1], [typed([2, 3])], ["x"])
    assert (get(store, 1).state, get(store, 1).spec.shape, store.device_bytes) == (
        READY,
        (2, 3),
        24,
    )


def test_a_declared_tensor_takes_one_buffer_that_fits(store):
    store.promise(1, typed([None, 3]))
    for wrong in (typed([2, 4]), typed([2, 3], "int32"), typed([3])):
        with pytest.raises(errors.InvalidArgument, match=r"declared as float32\[\?,3\]"):
            store.attach(1, wrong, "x")
    assert get(store, 1).state is PENDING
    store.attach(1, typed([2, 3]), "x")
    assert get(store, 1).spec.shape == (2, 3)
    with pytest.raises(errors.FailedPrecondition, match="already has its value"):
        store.attach(1, typed([2, 3]), "y")


def test_a_result_that_does_not_fit_its_declaration_fails(store):
    compute(store, 1, declared=typed([None]))
    assert "declared as float32[?]" in str(get(store, 1).error)


def test_waiting_work_holds_up_nothing_else(store):
    store.promise(1, SCALAR)
    store.adopt([2], [SCALAR], ["b"])
    compute(store, 3, 1, 2)
    compute(store, 4, 2)
    assert (get(store, 3).state, get(store, 4).buffer) == (PENDING, "f(b)")
    store.release([2])
    store.attach(1, SCALAR, "a")
    assert get(store, 3).buffer == "f(a,b)"


def test_a_failure_reaches_dependants_at_once_and_nothing_else(store):
    for id in (1, 2):
        store.promise(id, SCALAR)
    compute(store, 3, 1, 2)
    compute(store, 4, 3)
    compute(store, 5, 2)
    store.fail(1, errors.Aborted("why"))
    assert [str(get(store, id).error) for id in (3, 4)] == ["why", "why"]
    assert get(store, 5).state is PENDING


def test_releasing_a_promise_cancels_what_waits_for_it(store):
    store.promise(1, SCALAR)
    compute(store, 2, 1)
    store.release([1])
    assert isinstance(get(store, 2).error, errors.Cancelled)


def test_a_job_waits_for_the_one_before_it_but_does_not_share_its_failure(store):
    store.promise(1, SCALAR)
    compute(store, 3, after=compute(store, 2, 1))
    assert get(store, 3).state is PENDING
    store.fail(1, errors.Aborted("why"))
    assert (get(store, 2).state, get(store, 3).state) == (FAILED, READY)


def test_a_long_chain_needs_no_deep_stack(store):
    store.promise(0, SCALAR)
    for id in range(1, 20_000):
        outputs = store.declare([id], [SCALAR])
        store.submit(
            Job(store.lookup([id - 1]), outputs, lambda j: store.finish(j, [SCALAR], ["x"]))
        )
        if id > 1:
            store.release([id - 1])
    store.attach(0, SCALAR, "x")
    assert (get(store, 19_999).state, store.device_bytes) == (READY, 8)


def test_ids_and_transitions_are_checked(store):
    store.adopt([1], [SCALAR], ["x"])
    with pytest.raises(errors.InvalidArgument, match="id 1 is already in use"):
        store.promise(1, SCALAR)
    tensor = get(store, 1)
    store.release([1, 99])
    with pytest.raises(errors.NotFound, match="no tensor has id 1"):
        store.lookup([1])
    assert (tensor.state, tensor.buffer) == (RELEASED, None)
    with pytest.raises(errors.Internal, match=r"RELEASED.*READY"):
        tensor.become(READY, "x")


class StoreAgainstModel(RuleBasedStateMachine):
    """The model keeps each id's expression and evaluates it from scratch."""

    def __init__(self):
        super().__init__()
        self.store, self.model, self.live, self.promised = CountingStore(), {}, [], []

    def new(self, value):
        self.live.append(len(self.model))
        self.model[len(self.model)] = value
        return self.live[-1]

    def expected(self, id):
        if not isinstance(self.model[id], list):
            return self.model[id]
        inputs = list(map(self.expected, self.model[id]))
        blocking = [state for state in (FAILED, PENDING) if state in inputs]
        return blocking[0] if blocking else f"f({','.join(inputs)})"

    @rule()
    def promise(self):
        self.promised.append(self.new(PENDING))
        self.store.promise(self.promised[-1], SCALAR)

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def compute(self, data):
        inputs = data.draw(st.lists(st.sampled_from(self.live), max_size=2))
        compute(self.store, self.new(inputs), *inputs)

    @precondition(lambda self: self.promised)
    @rule(data=st.data(), succeed=st.booleans())
    def settle(self, data, succeed):
        self.promised.remove(id := data.draw(st.sampled_from(self.promised)))
        self.model[id] = str(id) if succeed else FAILED
        if succeed:
            self.store.attach(id, SCALAR, str(id))
        else:
            self.store.fail(id, errors.Aborted())

    @precondition(lambda self: self.live)
    @rule(data=st.data())
    def release(self, data):
        self.live.remove(id := data.draw(st.sampled_from(self.live)))
        if id in self.promised:
            self.promised.remove(id)
            self.model[id] = FAILED
        self.store.release([id])

    @invariant()
    def agrees(self):
        tensors = self.store.lookup(self.live)
        assert [t.buffer or t.state for t in tensors] == list(map(self.expected, self.live))

    def teardown(self):
        self.store.release(self.live)
        assert self.store.device_bytes == 0


TestStoreAgainstModel = StoreAgainstModel.TestCase
TestStoreAgainstModel.settings = settings(max_examples=100, stateful_step_count=25)
