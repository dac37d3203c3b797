"""Quotas and the eviction policy, driven with no server."""

from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from outboard_proto.shapes import TensorSpec
from outboard_server.policy import quotas
from outboard_server.policy.claims import Claim, Resident
from outboard_server.policy.eviction import MAX_RESIDENCY, EvictionPolicy, choose_tensors
from outboard_server.policy.fair_queue import Flow
from outboard_server.policy.ledger import Demand, Ledger
from outboard_server.tensors import Memory, Swapped, Tensor, tensor_type

DEVICE = Memory(0, 0, "device", on_device=True, pool=0)
CAPACITY = 1000
TOKENS = {"a": 700, "b": 400, "c": None}
picks = st.integers(0, 100)


def typed(size):
    return tensor_type(TensorSpec([size], "uint8"), DEVICE)


def demand(growth, scratch=0):
    return Demand("a step", [growth, 0], [scratch, 0])


def move(ledger, tensor):
    """Off its device, or back."""
    is_outward = tensor.swapped is None
    ledger.start_move(tensor)
    ledger.end_move(tensor, Swapped() if is_outward else object())


class Quotas(RuleBasedStateMachine):
    """Sessions allocate within their leases and beyond them, and leave variables behind."""

    def __init__(self):
        super().__init__()
        self.ledger = Ledger([CAPACITY, CAPACITY])
        self.sessions, self.holds, self.balance = [], [], {}

    def pick(self, number):
        return self.sessions[number % len(self.sessions)]

    def keep(self, account, size):
        self.holds.append((account, self.ledger.adopt(account, typed(size), object())))

    @rule(token=st.sampled_from(sorted(TOKENS)), quota=st.sampled_from([None, 300, 600]))
    def connect(self, token, quota):
        self.sessions.append(account := self.ledger.open("a session", quota, token, TOKENS[token]))
        quotas.extend_lease(self.ledger, account)
        self.balance[account] = account.lease

    @precondition(lambda self: self.sessions)
    @rule(who=picks, size=st.integers(0, 500))
    def reserve(self, who, size):
        account = self.pick(who)
        account.lease = min(account.lease, self.balance[account])
        if quotas.charge(self.ledger, account, demand(size)):
            account.owe(demand(size), -1)
            quotas.extend_lease(self.ledger, account, size)
            self.balance[account] = account.lease
            assert self.balance[account] >= size

    @precondition(lambda self: self.sessions)
    @rule(who=picks, size=st.integers(0, 300), scratch=st.sampled_from([0, 0, 100]))
    def allocate(self, who, size, scratch):
        account, wanted = self.pick(who), demand(size, scratch)
        if not quotas.charge(self.ledger, account, wanted):
            assert wanted.peak > self.balance[account], "a lease is a promise"
            assert "needs" in str(quotas.refusal(self.ledger, account, wanted))
            return
        account.owe(wanted, -1)
        self.balance[account] = min(max(self.balance[account] - size, 0), account.lease)
        self.keep(account, size)

    @precondition(lambda self: self.sessions)
    @rule(who=picks)
    def extend_lease(self, who):
        quotas.extend_lease(self.ledger, self.pick(who))

    @precondition(lambda self: self.holds)
    @rule(which=picks)
    def release(self, which):
        account, tensor = self.holds.pop(which % len(self.holds))
        self.ledger.drop(account, [tensor])

    @precondition(lambda self: self.holds)
    @rule(which=picks)
    def move(self, which):
        move(self.ledger, self.holds[which % len(self.holds)][1])

    @precondition(lambda self: self.sessions)
    @rule(who=picks)
    def disconnect_and_leave_variables(self, who):
        self.sessions.remove(account := self.pick(who))
        for tensor in [tensor for holder, tensor in self.holds if holder is account]:
            self.ledger.share(account, tensor)
            self.ledger.drop(account, [tensor])
        self.ledger.close(account)
        self.ledger.forget(account)

    @invariant()
    def limits_hold(self):
        for tenant in self.ledger.tenants.values():
            assert sum(each.total for each in tenant.accounts) <= (tenant.quota or 10**9)
        for account in self.sessions:
            assert account.total <= min(account.quota or CAPACITY, CAPACITY)

    @invariant()
    def each_tensor_is_paid_for_once(self):
        held = sum(tensor.type.nbytes for _, tensor in self.holds)
        assert sum(account.total for account in self.ledger.accounts) == held

    def teardown(self):
        while self.holds:
            self.release(0)
        for account in self.sessions:
            self.ledger.close(account)
        assert not any(account.total or account.holdings for account in self.ledger.accounts)
        assert self.ledger.free(0) == CAPACITY


TestQuotas = Quotas.TestCase
TestQuotas.settings = settings(max_examples=60, stateful_step_count=60)


def test_a_variable_stays_with_its_token_and_no_reader_inherits_the_charge():
    ledger = Ledger([CAPACITY, CAPACITY])
    publisher, reader = ledger.open("1", None, "a", 500), ledger.open("2", None, "b", 50)
    tensor = ledger.adopt(publisher, typed(100), object())
    ledger.share(publisher, tensor)
    ledger.drop(publisher, [tensor])
    ledger.hold(reader, tensor)
    assert (publisher.total, reader.total) == (100, 0)
    ledger.close(publisher)
    assert (publisher.tenant.account.total, reader.total) == (100, 0)
    ledger.drop(publisher, [tensor])
    assert (publisher.tenant.account.total, reader.total, ledger.free(0)) == (0, 0, CAPACITY - 100)
    assert quotas.charge(ledger, reader, demand(50))
    ledger.drop(reader, [tensor])
    assert ledger.free(0) == CAPACITY


class Device:
    """Sessions that each need all of their arrays for every step."""

    MOVE_SECONDS_PER_BYTE = 1e-3

    def __init__(self, sizes, all_are_busy=False):
        self.all_are_busy = all_are_busy
        self.ledger = Ledger([CAPACITY, CAPACITY])
        self.policy, self.now, self.moved = EvictionPolicy(self.ledger), 0.0, 0
        self.tensors, self.claims = {}, {}
        for number, pieces in enumerate(sizes):
            account = self.ledger.open(str(number), None, str(number), None)
            tensors = [self.ledger.adopt(account, typed(size), object()) for size in pieces]
            resident = Resident(account, Flow(account.tenant, 1), tensors.copy)
            self.policy.residents[account], self.tensors[resident] = resident, tensors
            for tensor in tensors:
                move(self.ledger, tensor)
        self.residents = list(self.tensors)
        self.steps = dict.fromkeys(self.residents, 0)

    def pass_time_moving(self, claim, size):
        self.now += (seconds := size * self.MOVE_SECONDS_PER_BYTE)
        claim.seconds_moving += seconds
        self.moved += size
        for other in self.residents if self.all_are_busy else ():
            other.last_used = self.now

    def try_step(self, resident, inputs):
        claim = self.claims.setdefault(resident, Claim(resident, None, demand(0), inputs))
        while (missing := self.policy.admit(claim, self.now)) is None:
            if not (victims := self.policy.choose(claim, self.now)):
                self.now += 0.001
                return
            for tensor in victims:
                self.pass_time_moving(claim, tensor.type.nbytes)
                move(self.ledger, tensor)
        assert self.ledger.free(0) >= 0
        self.pass_time_moving(claim, claim.needs[0])
        for tensor in missing:
            self.ledger.end_move(tensor, object())
        self.policy.arrived(claim, self.now)
        self.now += 0.01
        self.policy.release(self.claims.pop(resident), self.now)
        self.steps[resident] += 1


@pytest.mark.parametrize("one_array_a_step", [False, True])
@pytest.mark.parametrize("sizes", [[[400]] * 4, [[100] * 6] * 2, [[900], [50] * 8, [300, 300]]])
def test_busy_sessions_take_turns_and_mostly_compute(sizes, one_array_a_step):
    device = Device(sizes, all_are_busy=True)
    while device.now < 200:
        for resident, tensors in device.tensors.items():
            at = device.steps[resident] % len(tensors)
            device.try_step(resident, tensors[at : at + 1] if one_array_a_step else tensors)
    assert device.moved * device.MOVE_SECONDS_PER_BYTE < 0.4 * device.now
    assert min(device.steps.values()) > 0.25 * max(device.steps.values())


def test_lost_sessions_go_first_and_then_the_longest_idle():
    device = Device([[300], [300], [300], [300], [300]])
    first, second, third, fourth, fifth = device.residents
    for resident in (first, second, third):
        device.try_step(resident, device.tensors[resident])
    device.now += MAX_RESIDENCY
    third.is_lost = True

    def on_device():
        return [each for each in device.residents if each.account.bytes_in_use]

    device.try_step(fourth, device.tensors[fourth])
    assert on_device() == [first, second, fourth]
    device.try_step(fifth, device.tensors[fifth])
    assert on_device() == [second, fourth, fifth]


def test_small_claims_do_not_each_search_all_the_stored_arrays():
    device = Device([[1] * CAPACITY, [1] * CAPACITY])
    first, second = device.residents
    device.try_step(first, device.tensors[first])
    device.now += MAX_RESIDENCY
    with mock.patch.object(device.policy, "_candidates", wraps=device.policy._candidates) as search:
        for tensor in device.tensors[second]:
            device.try_step(second, [tensor])
    assert (first.account.bytes_in_use, second.account.bytes_in_use) == (0, CAPACITY)
    assert search.call_count <= 64


def test_no_more_is_moved_than_needed():
    tensors = [Tensor(typed(size), object(), None) for size in (1, 10, 100, 500)]
    for lack, sizes in {5: [10], 100: [100], 505: [500, 10], 9999: [500, 100, 10, 1]}.items():
        assert [tensor.type.nbytes for tensor in choose_tensors(tensors, lack)] == sizes
