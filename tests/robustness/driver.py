"""Random commands for two sessions of one token, each checked against the model.

One session asks for credit, and so hears of a refusal at the call. The other has none, hears
through its outputs, and is the one whose link is cut.
"""

import random
from collections import Counter

import numpy as np
import pytest

from outboard.publishing import requests
from outboard.wire.lease import MemoryLease, PythonBalance
from outboard_proto import errors
from outboard_proto.v1.operations_pb2 import Access
from outboard_proto.v1.outboard_pb2 import Command
from robustness.model import Model, Value
from robustness.raw import RawClient, adder, spec
from servers import eventually

LENGTHS = [0, 16, 64 << 10, 160 << 10, 160 << 10]  # the largest travels in chunks
QUOTA = 3 << 20
WEIGHTS = {
    "upload": 8,
    "declare": 1,
    "wait_for": 2,
    "attach": 4,
    "fail": 1,
    "copy": 2,
    "execute": 10,
    "subtract": 3,
    "misuse": 1,
    "fetch": 6,
    "release": 4,
    "publish": 1.5,
    "attach_published": 2,
    "unpublish": 1.5,
    "assign": 1,
    "assign_add": 2,
    "read": 2,
    "delete": 1,
    "switch": 3,
    "check_status": 1,
    "evict": 0.2,
}


class _Client(RawClient):
    def __init__(self, address, asks_for_credit):
        super().__init__(address)
        self.address = address
        self.credit = MemoryLease(self.stream, PythonBalance()) if asks_for_credit else None
        if not asks_for_credit:
            self.ask(reserve={"surrender": True})
        self.fetches = []
        self.adders, self.handles = {}, {}
        for length in set(LENGTHS):
            self.adders[length] = self.ask(adder(length), compile={}).id
            opening = {"container": "variables", "name": str(length), "spec": spec(length)}
            self.handles[length] = self.make(op={"open_variable": opening})


class Driver:
    def __init__(self, server, token, address, rough_address, seed):
        self.counts = Counter()
        self.history = []
        self._server, self._token = server, token
        self._chance, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self._model, self._welcomed = Model(), set()
        self._client, self._other = (
            self._connect(address, True),
            self._connect(rough_address, False),
        )

    def run(self, steps):
        try:
            for name in self._chance.choices(list(WEIGHTS), list(WEIGHTS.values()), k=steps):
                self.history.append(name)
                getattr(self, name)()
                self._tidy()
            for _ in range(2):
                for id in list(self._values):
                    self._check(id) if not self._values[id].is_promised else self._release(id)
                self._check_fetches()
                self.switch()
            self.check_status()
        except BaseException as error:
            error.add_note(f"{self._token}, step {len(self.history)}: {self.history[-20:]}")
            raise
        finally:
            self._client.close()
            self._other.close()

    def _tidy(self):
        """Keep failures and a full quota from crowding out everything else."""
        is_full = self._model.bytes_held > QUOTA - (1 << 20)
        id = self._pick(lambda value: value.error or (is_full and value.length > 16))
        if id and self._chance.random() < 0.35:
            self._check(id)
            self._release(id)

    def _connect(self, address, asks_for_credit):
        client = _Client(address, asks_for_credit)
        self._model.sessions[client] = {}
        self._welcomed.add(client.id)
        return client

    @property
    def _values(self):
        return self._model.sessions[self._client]

    def _pick(self, wanted=lambda value: True):
        ids = [id for id, value in self._values.items() if wanted(value)]
        return self._chance.choice(ids) if ids else None

    def _pick_ready(self):
        return self._pick(lambda value: value.array is not None)

    def _pick_pair(self):
        awaited = [each for _, _, inputs, _ in self._model.jobs for each in inputs]
        held = self._pick(lambda value: value.array is not None and value in awaited)
        if (a := held if held and self._chance.random() < 0.3 else self._pick()) is None:
            return None
        first = self._values[a]
        b = self._pick(lambda value: value.length == first.length and value is not first)
        return b and (a, b)

    def _array(self, length):
        return self._numbers.integers(-1000, 1000, length, np.int32)

    def _may_send(self, size):
        """Whether to send a command that needs `size`, and the error that it will then get."""
        model, credit = self._model, self._client.credit
        if not size or model.bytes_held + model.bytes_to_come + size <= QUOTA:
            if credit:
                credit.spend_on_array(size, 0)
            return True, None
        if model.jobs:  # whether it fits depends on when they are charged
            return False, None
        self.counts["refusals"] += 1
        if credit:
            with pytest.raises(errors.ResourceExhausted, match="quota"):
                credit.spend_on_array(size, 0)
        return not credit, errors.ResourceExhausted

    def _make(self, function, ids, size=None, **command):
        inputs = [self._values[id] for id in ids]
        if any(each.error for each in inputs) and self._model.bytes_held + (1 << 20) > QUOTA:
            return None  # either error would be right
        is_sent, error = self._may_send(inputs[0].nbytes if size is None else size)
        if not is_sent or (error and any(each.is_pending for each in inputs)):
            return None
        id = self._client.make(**command)
        self._values[id] = (
            Value(inputs[0].length, error=error)
            if error
            else self._model.compute(self._client, function, inputs)
        )
        return id

    def _check(self, id):
        if not (value := self._values[id]).is_pending:
            self._compare(self._client.ask_later(fetch={"tensor": id}), value)

    def _compare(self, answer, value):
        if value.error:
            with pytest.raises(value.error):
                answer.wait()
        else:
            answer.wait()
            np.testing.assert_array_equal(np.frombuffer(answer.data, np.int32), value.array)
        self.counts["errors" if value.error else "values"] += 1

    def _check_fetches(self):
        fetches = self._client.fetches
        for answer, value in fetches:
            if not value.is_pending:
                self._compare(answer, value)
        fetches[:] = [(answer, value) for answer, value in fetches if value.is_pending]

    def _resolve(self, value, array=None, error=None):
        value.array, value.error, value.is_promised = array, error, False
        self._model.settle()

    def _release(self, id):
        self._client.stream.release(id)
        self._forget(id)

    def _forget(self, id):
        if (value := self._values.pop(id)).is_promised:
            self._resolve(value, error=errors.Cancelled)

    def upload(self):
        array = self._array(self._chance.choice(LENGTHS))
        is_sent, error = self._may_send(array.nbytes)
        if is_sent:
            self._values[self._client.put(array)] = Value(
                len(array), None if error else array, error
            )

    def declare(self):
        length = self._chance.choice(LENGTHS)
        id = self._client.make(declare={"spec": spec(self._chance.choice([length, None]))})
        self._values[id] = Value(length, is_promised=True)

    def attach(self):
        if (id := self._pick(lambda value: value.is_promised)) is None:
            return
        array = self._array(self._values[id].length)
        is_sent, error = self._may_send(array.nbytes)
        if is_sent:
            answer = self._client.ask_later(array, attach={"tensor": id, "spec": spec(len(array))})
            if error:
                with pytest.raises(error):
                    answer.wait()
            else:
                answer.wait()
                self._resolve(self._values[id], array)

    def fail(self):
        if id := self._pick(lambda value: value.is_promised):
            failure = errors.to_wire(errors.Aborted("no value"))
            self._client.stream.send(Command(id=id, fail={"failure": failure}))
            self._resolve(self._values[id], error=errors.Aborted)

    def copy(self):
        if id := self._pick():
            self._make(np.copy, [id], copy={"tensor": id})

    def wait_for(self):
        """Make work that holds a ready value while it waits for a declared one."""
        if a := self._pick_ready():
            length = self._values[a].length
            self._values[b := self._client.make(declare={"spec": spec(length)})] = Value(
                length, is_promised=True
            )
            request = {"executable": self._client.adders[length], "inputs": [a, b], "keep": [0]}
            self._make(np.add, [a, b], execute=request)

    def execute(self):
        if not (pair := self._pick_pair()):
            return
        first, keeps = self._values[pair[0]], self._chance.random() < 0.3
        is_free = not (keeps or first.is_shared or self._model.jobs or first.is_pending)
        is_free &= not self._values[pair[1]].is_pending
        request = {"executable": self._client.adders[first.length], "inputs": pair}
        request["keep"] = [0] if keeps else []
        if self._make(np.add, pair, 0 if is_free else None, execute=request) and not keeps:
            self.counts["donations"] += 1
            self._forget(pair[0])

    def subtract(self):
        if (pair := self._pick_pair()) and not any(self._values[id].is_pending for id in pair):
            run = {"operation": {"op": {"name": "Sub"}, "output_count": 1}, "inputs": pair}
            if id := self._make(np.subtract, pair, op={"run": run}):
                self._check(id)  # it may be waiting for its compile, and holding its inputs

    def misuse(self):
        unknown = self._client.stream.new_ids()
        self._values[self._client.make(copy={"tensor": unknown})] = Value(16, error=errors.NotFound)
        if id := self._pick_ready():
            with pytest.raises(errors.FailedPrecondition):
                self._client.ask(self._array(1), attach={"tensor": id, "spec": spec(1)})

    def fetch(self):
        """The reply is read later, when the tensor may have been donated, moved or released."""
        if self._chance.random() < 0.4:
            self._check_fetches()
        if id := self._pick():
            answer = self._client.ask_later(fetch={"tensor": id})
            self._client.fetches.append((answer, self._values[id]))

    def release(self):
        if id := self._pick():
            self._release(id)

    def publish(self):
        if not all(ids := [self._pick_ready() for _ in range(self._chance.randint(1, 2))]):
            return
        name, persist = self._chance.choice("ab"), self._chance.random() < 0.2
        tensors = {str(position): id for position, id in enumerate(ids)}
        requests.publish(self._client.stream, name, tensors, "", False, persist)
        self._model.publications[name] = [self._share(id) for id in ids]

    def _share(self, id):
        self._values[id].is_shared = True
        return self._values[id]

    def attach_published(self):
        name, stream = self._chance.choice("ab"), self._client.stream
        opened = requests.opened(stream, name, self._token, False)
        if name not in self._model.publications:
            with pytest.raises(errors.NotFound):
                opened.__enter__()
            return
        with opened as (snapshot, _):
            for position, value in enumerate(self._model.publications[name]):
                stream.send(requests.read_command(id := stream.new_ids(), snapshot, position))
                self._values[id] = value

    def unpublish(self):
        name = self._chance.choice("ab")
        if self._model.publications.pop(name, None):
            requests.delete(self._client.stream, name)
        else:
            with pytest.raises(errors.NotFound):
                requests.delete(self._client.stream, name)

    def _access(self, length, action, *inputs):
        access = {"variable": self._client.handles[length], "action": action}
        return self._client.make(op={"run": {"operation": {"access": access}, "inputs": inputs}})

    def assign(self):
        if id := self._pick_ready():
            self._access(length := self._values[id].length, Access.ACTION_ASSIGN, id)
            self._model.variables[length] = self._share(id)

    def assign_add(self):
        variables = self._model.variables
        id = self._pick(lambda value: value.array is not None and value.length in variables)
        if id is None or self._may_send((value := self._values[id]).nbytes) != (True, None):
            return
        self._access(value.length, Access.ACTION_ASSIGN_ADD, id)
        assert not self._client.ask(op={"sync": {}}).op.failures
        total = variables[value.length].array + value.array
        variables[value.length] = Value(value.length, total, is_shared=True)

    def read(self):
        length = self._chance.choice(LENGTHS)
        unassigned = Value(length, error=errors.FailedPrecondition)
        id = self._access(length, Access.ACTION_READ)
        self._values[id] = self._model.variables.get(length, unassigned)

    def delete(self):
        self._access(length := self._chance.choice(LENGTHS), Access.ACTION_DELETE)
        self._model.variables.pop(length, None)

    def switch(self):
        self._client.catch_up()
        self._client, self._other = self._other, self._client

    def check_status(self):
        self._client.catch_up()
        model = self._model
        expected = model.bytes_held, {each.id: len(ids) for each, ids in model.sessions.items()}

        def is_as_expected():
            status = self._server.status()
            (token,) = (each for each in status.tokens if each.name == self._token)
            own = {each.id: each.tensors for each in status.sessions if each.token == self._token}
            for id in own.keys() - self._welcomed:  # a cut took its welcome, so it is empty
                assert not own.pop(id)
            self.counts["seen swapped"] += bool(token.bytes_swapped)
            self.history.append((token.bytes_in_use + token.bytes_swapped, own, expected))
            return self.history[-1][:2] == expected

        eventually(is_as_expected, 10)  # status takes no session's lock, so it can catch a move

    def evict(self):
        client = self._client
        client.catch_up()
        self._server.evict(client.id, "it is a test")
        with pytest.raises(errors.Error, match="it is a test"):
            client.catch_up()
        client.close()
        self._model.end(client)
        self._client = self._connect(client.address, bool(client.credit))
        self.counts["evictions"] += 1
