"""Quotas and the line for room, driven with no server."""

from unittest import mock

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from outboard_server.memory import line as rules
from outboard_server.memory.line import Claim, Line, Resident, choose_tensors

from outboard_proto.shapes import TensorSpec
from outboard_server.policy.ledger import Demand, Ledger
from outboard_server.tensors import Memory, Storage, Tensor, tensor_type

DEVICE = Memory(0, 0, "device", on_device=True, pool=0)
CAPACITY = 1000
TOKENS = {"a": 700, "b": 400, "c": None}
picks = st.integers(0, 100)


def typed(size):
    return tensor_type(TensorSpec([size], "uint8"), DEVICE)


def demand(growth, scratch=0):
    return Demand("a step", [growth, 0], [scratch, 0])


class Quotas(RuleBasedStateMachine):
    """Sessions allocate with credit, with slack and with neither, and share what they hold."""

    def __init__(self):
        super().__init__()
        self.ledger = Ledger([CAPACITY, CAPACITY])
        self.sessions, self.holds, self.balance = [], [], {}

    def pick(self, number):
        return self.sessions[number % len(self.sessions)]

    def keep(self, account, size):
        self.holds.append((account, storage := Storage(typed(size), object())))
        self.ledger.hold(account, storage)

    @rule(token=st.sampled_from(sorted(TOKENS)), quota=st.sampled_from([None, 300, 600]))
    def connect(self, token, quota):
        self.sessions.append(account := self.ledger.open("a session", quota, token, TOKENS[token]))
        self.balance[account] = self.ledger.grant_credit(account)

    @precondition(lambda self: self.sessions)
    @rule(who=picks, size=st.integers(0, 500))
    def reserve(self, who, size):
        account = self.pick(who)
        account.slack = account.granted = 0
        account.credit = min(account.credit, self.balance[account])
        if self.ledger.fits(account, demand(size)):
            self.balance[account] = self.ledger.grant_credit(account, size)
            assert self.balance[account] >= size

    @precondition(lambda self: self.sessions)
    @rule(who=picks, size=st.integers(0, 300), scratch=st.sampled_from([0, 0, 100]))
    def allocate(self, who, size, scratch):
        account, wanted = self.pick(who), demand(size, scratch)
        has_credit = wanted.peak <= self.balance[account]
        if wanted.peak <= account.slack:
            account.slack -= size
        else:
            account.slack = account.granted = 0
            if not self.ledger.charge(account, wanted):
                assert not has_credit, "credit is a promise"
                assert "needs" in str(self.ledger.refusal(account, wanted))
                return
            account.owe(wanted, -1)
        self.balance[account] = min(max(self.balance[account] - size, 0), account.credit)
        self.keep(account, size)

    @precondition(lambda self: self.sessions)
    @rule(who=picks)
    def get_slack(self, who):
        self.ledger.grant_slack(self.pick(who))

    @precondition(lambda self: self.holds)
    @rule(which=picks)
    def release(self, which):
        self.ledger.drop(*self.holds.pop(which % len(self.holds)))

    @precondition(lambda self: self.holds)
    @rule(which=picks, resident=st.booleans())
    def move(self, which, resident):
        self.ledger.set_resident(self.holds[which % len(self.holds)][1], resident)

    @precondition(lambda self: self.sessions)
    @rule(who=picks)
    def disconnect_and_leave_variables(self, who):
        self.sessions.remove(account := self.pick(who))
        self.ledger.close(account)

    @invariant()
    def limits_hold(self):
        for tenant in self.ledger.tenants.values():
            assert sum(each.total for each in tenant.accounts) <= (tenant.quota or 10**9)
        for account in self.sessions:
            assert account.total <= min(account.quota or CAPACITY, CAPACITY)

    @invariant()
    def each_storage_is_paid_for_once(self):
        held = sum(storage.type.nbytes for _, storage in self.holds)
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
    storage = Storage(typed(100), object())
    ledger.hold(publisher, storage)
    ledger.hold(reader, storage)
    assert (publisher.total, reader.total) == (100, 0)
    ledger.close(publisher)
    assert (publisher.tenant.estate.total, reader.total) == (100, 0)
    ledger.drop(publisher, storage)
    assert (publisher.tenant.estate.total, reader.total, ledger.free(0)) == (0, 0, CAPACITY - 100)
    assert ledger.charge(reader, demand(50))
    ledger.drop(reader, storage)
    assert ledger.free(0) == CAPACITY


class Device:
    """Sessions that each need all of their arrays for every step."""

    MOVE_SECONDS_PER_BYTE = 1e-3

    def __init__(self, sizes, all_are_busy=False):
        self.all_are_busy = all_are_busy
        self.ledger = Ledger([CAPACITY, CAPACITY])
        self.line, self.now, self.moved = Line(self.ledger), 0.0, 0
        self.tensors, self.claims, self.moving = {}, {}, {}
        for number, pieces in enumerate(sizes):
            account = self.ledger.open(str(number), None, str(number), None)
            resident = self.line.residents[account] = Resident(account)
            self.tensors[resident] = [Tensor.of(Storage(typed(size), object())) for size in pieces]
            for tensor in self.tensors[resident]:
                self.ledger.hold(account, tensor.storage)
                self.ledger.set_resident(tensor.storage, False)
        self.residents = list(self.tensors)
        self.steps = dict.fromkeys(self.residents, 0)

    def pass_time_moving(self, resident, size):
        self.now += (seconds := size * self.MOVE_SECONDS_PER_BYTE)
        self.moving[resident] = self.moving.get(resident, 0) + seconds
        self.moved += size
        for other in self.residents if self.all_are_busy else ():
            other.last_used = self.now

    def try_step(self, resident, inputs):
        claim = self.claims.setdefault(resident, Claim(resident, demand(0), inputs))
        while not self.line.admit(claim, self.now):
            if not (victims := self.line.choose_victims(claim, self.now)):
                self.now += 0.001
                return
            for storage in victims:
                self.pass_time_moving(resident, storage.type.nbytes)
                self.ledger.set_resident(storage, False)
        assert self.ledger.free(0) >= 0
        self.pass_time_moving(resident, claim.needs[0])
        self.line.arrived(claim, self.moving.pop(resident), self.now)
        self.now += 0.01
        self.line.release(self.claims.pop(resident), self.now)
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
    device.now += rules.MAX_TENURE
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
    device.now += rules.MAX_TENURE
    with mock.patch.object(device.line, "_candidates", wraps=device.line._candidates) as search:
        for tensor in device.tensors[second]:
            device.try_step(second, [tensor])
    assert (first.account.bytes_in_use, second.account.bytes_in_use) == (0, CAPACITY)
    assert search.call_count <= 64


def test_no_more_is_moved_than_needed():
    tensors = [Tensor(typed(size), object()) for size in (1, 10, 100, 500)]
    for lack, sizes in {5: [10], 100: [100], 505: [500, 10], 9999: [500, 100, 10, 1]}.items():
        assert [tensor.type.nbytes for tensor in choose_tensors(tensors, lack)] == sizes
