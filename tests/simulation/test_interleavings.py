"""Several sessions' commands, completions, failures and cuts, in an order that a seed chooses.

To repeat a failure, call `simulate` with the seed that it names.
"""

import functools
import random
from collections import Counter

import pytest

from outboard_proto.errors import Cancelled, DeadlineExceeded, ResourceExhausted
from outboard_proto.v1.operations_pb2 import Access
from outboard_server.access.rights import Token
from outboard_server.session import events, window
from outboard_server.variables.store import Place
from simulation import invariants
from simulation.clients import Client
from simulation.fakes import DEVICES, LARGE, SCALAR
from simulation.world import World

CAPACITY = 10 * LARGE.nbytes
MOST_HELD = 4 * LARGE.nbytes  # by one client: two fit together, and three do not
MAX_STEPS = 100_000
RARE_EVENTS = ("Arrived", "Asked", "Decision", "Dispatch", "Move", "Recall", "Stalled")
TOKENS = ("alice", "bob")


class RandomClient(Client):
    """Each update adds a digit of its own to its token's counter, so the sum shows which count."""

    def __init__(self, world, rng, token, quota, commands, digits):
        super().__init__(world, token, quota)
        self.rng, self.left, self.digits = rng, commands, digits
        self.added = 0
        self.is_lost = self.is_leaving = self.was_evicted = False
        self.counter = self.open_variable("counter")
        self.runner.may_stall = rng.random() < 0.3
        for name in rng.sample(sorted(world.worker.programs), 3):
            self.compile(name)

    def steps(self):
        if self.has_ended or self.is_leaving:
            return []
        if self.is_lost:
            return [self._come_back]
        steps = [self.answer] if self.questions else []
        if self.runner.graph.account.transient > MOST_HELD and (self.promises or self.questions):
            steps += [self._keep_promise] if self.promises else []  # or it would outgrow the device
        elif self.left and len(self.runner.commands) < 4 and (self.programs or not self.awaited):
            steps.append(self._act)
        elif not self.left and self.promises:
            steps.append(self._keep_promise)
        elif not (self.left or self.awaited):
            steps.append(self._leave)
        return steps

    def _act(self):
        self.left -= 1
        rng = self.rng
        settled = [id for id in self.tensors if id not in self.attaching]
        while settled and sum(self.tensors[id].type.nbytes for id in settled) > MOST_HELD:
            self.release(settled.pop(rng.randrange(len(settled))))
        acts = [self._run] * 8 + [self._update] * 2 + [self._keep_promise, self._misfortune]
        if settled:
            id = rng.choice(settled)
            acts += [functools.partial(self.fetch, id)] * 3
            acts += [lambda: self.release(id), lambda: self.copy(id, rng.choice(DEVICES))]
        rng.choice(acts)()
        if not self.left:
            for id in list(self.tensors)[-3:]:
                self.fetch(id)
            self.sync()

    def _run(self):
        rng = self.rng
        if self.programs:
            name, inputs = rng.choice(sorted(self.programs)), []
            for type in self.world.worker.programs[name].input_types:
                inputs.append(self._argument(type, inputs))
            keep = rng.random() < 0.2 or not self.attaching.union(self.promises).isdisjoint(inputs)
            self.execute(name, inputs, thread=rng.randrange(2), keep=keep)

    def _argument(self, type, taken):
        rng, device = self.rng, type.memory.device_id
        known = [id for id, each in self.tensors.items() if each.type is type and id not in taken]
        if known and rng.random() < 0.8:
            return rng.choice(known[-2:])
        if device == 0 and rng.random() < 0.2:
            return self.declare(type.spec)
        return self.upload(type.spec, rng.randrange(1000), device, rng.choice([1, 1, 2]))

    def _keep_promise(self):
        for id in list(self.promises)[:1]:
            if self.rng.random() < 0.7:
                self.attach(id, self.rng.randrange(1000))
            else:
                self.fail(id)

    def _update(self):
        if digit := next(self.digits, 0):
            self.update(self.counter, tensor := self.upload(SCALAR, digit))
            self.release(tensor)
            self.added += digit

    def _misfortune(self):
        chance = self.rng.random()
        if chance < 0.4:
            self.is_lost = self.runner.graph.resident.is_lost = True
        elif chance < 0.55:
            self.excuses += (Cancelled,)
            self.has_ended = self.was_evicted = True
            self.runner.commands.clear()
            self.runner.tell(events.Close())
        elif chance < 0.7:
            self._leave()

    def _come_back(self):
        self.is_lost = self.runner.graph.resident.is_lost = False

    def _leave(self):
        self.excuses += (Cancelled,)
        self.is_leaving = True
        self.goodbye()

    def _is_excused(self, failure):
        return super()._is_excused(failure) or (
            Cancelled in self.excuses and "the client has gone" in failure.message
        )


def simulate(seed, commands):
    rng = random.Random(seed)
    is_harsh = rng.random() < 0.4
    world = World(rng.choice([CAPACITY, CAPACITY, 1 << 30]), is_cpu=rng.random() < 0.5)
    clients = _populate(world, rng, commands, is_harsh)
    for program in world.worker.programs.values():
        if rng.random() < 0.7:  # an earlier session has found it brief
            world.admission.cost(program).learn(1e-4)
    if is_harsh:
        world.worker.refuses = lambda: rng.random() < 0.05
    for _ in range(MAX_STEPS):
        steps = world.steps() + [step for client in clients for step in client.steps()]
        if world.alarms and (not steps or rng.random() < 0.02 * is_harsh):
            world.now = max(world.now, world.alarms[0][0])
        elif steps:
            world.now += rng.choice([1e-5, 1e-5, 1e-4, 2e-3])
            before = world.counts.total()
            rng.choice(steps)()
            if world.counts.total() != before:
                invariants.check(world)
        else:
            break
    assert not world.runners, "the sessions are stuck"
    _check_counters(world, clients, is_harsh)
    invariants.check_deserted(world)
    return world.counts


def _populate(world, rng, commands, is_harsh):
    clients = []
    limits = [None, 3 * LARGE.nbytes, 6 * LARGE.nbytes] if is_harsh else [None]
    tokens = [Token(name, rng.choice(limits), rng.choice([1, 3])) for name in TOKENS]
    digits = {token: (4**power for power in range(31)) for token in tokens}
    for token in tokens:
        first = Client(world, token)
        first.update(first.open_variable("counter"), first.upload(SCALAR, 0), Access.ACTION_ASSIGN)
        first.goodbye()
    world.settle()
    for token in rng.choices(tokens, k=rng.randint(2, 4)):
        client = RandomClient(world, rng, token, rng.choice(limits), commands, digits[token])
        client.excuses = (ResourceExhausted, DeadlineExceeded) if is_harsh else ()
        clients.append(client)
    return clients


def _check_counters(world, clients, is_harsh):
    """No update counts twice, and none is lost but by an eviction or with a failure."""
    for name in TOKENS:
        place, own = (
            Place(name, ""),
            [c for c in clients if c.runner.graph.caller.token.name == name],
        )
        total = world.variables.container(place, name).tensors["counter"].contents.value
        assert not total & ~sum(client.added for client in own)
        for client in own:
            assert is_harsh or client.was_evicted or not client.failures
            has_heard_all = not (is_harsh and (client.left or client.awaited))
            if has_heard_all and not (client.was_evicted or client.failures):
                assert total & client.added == client.added
        world.variables.replace(place, None)


def run_seeds(seeds, commands):
    counts = Counter()
    for seed in seeds:
        try:
            counts += simulate(seed, commands)
        except BaseException as error:
            error.add_note(f"in simulate({seed}, {commands})")
            raise
    assert all(counts[each] for each in RARE_EVENTS), counts


@pytest.fixture(autouse=True)
def small_window(monkeypatch):
    monkeypatch.setattr(window, "MAX_WEIGHT", 6)


@pytest.mark.parametrize("first", range(0, 2000, 500))
def test_short_sessions(first):
    run_seeds(range(first, first + 500), commands=4)


def test_longer_sessions():
    run_seeds(range(100), commands=40)


@pytest.mark.parametrize(("seed", "commands"), [(12114, 10)])
def test_seeds_that_once_failed(seed, commands):
    assert simulate(seed, commands)["Command"]


@pytest.mark.fuzz
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("commands", [10, 30, 100])
def test_many_more_seeds(commands):
    run_seeds(range(10_000, 10_000 + 100_000 // commands), commands)
