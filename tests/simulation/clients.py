"""A client that knows what each of its tensors should hold, and checks every reply."""

import itertools

from outboard_proto import errors
from outboard_proto.v1.operations_pb2 import Access, Operation
from outboard_proto.v1.ops_pb2 import OpCommand, OpenVariable, Run, Sync
from outboard_proto.v1.outboard_pb2 import Command, Empty
from outboard_proto.v1.programs_pb2 import CallbackResult, Compile, Execute
from outboard_proto.v1.transfers_pb2 import Attach, Copy, Declare, Fail, Fetch, Upload
from outboard_server.session import events
from outboard_server.tensors import tensor_type
from simulation.fakes import SCALAR, array_of

FAILED = None


class Value:
    """What a tensor should hold. `known` remembers that until a promise changes."""

    def __init__(self, type, compute, known):
        self.type, self._compute, self._known = type, compute, known

    def get(self):
        if self not in self._known:
            self._known[self] = self._compute()
        return self._known[self]


class Client:
    def __init__(self, world, token=None, quota=None):
        self.world, self.runner = world, world.open(self, token, quota)
        self.tensors, self.programs = {}, {}
        self.promises, self.attaching = {}, set()
        self.awaited = {}
        """For each request, the function that checks its reply."""
        self.replies = {}
        self.questions = []
        self.called_back = []
        self.failures = []
        """Of the updates of variables, as syncs reported them."""
        self.excuses = ()
        """The errors that any command may meet in this world."""
        self.has_ended = False
        self._known = {}
        self._ids = itertools.count(1, 8)  # room for a program's outputs

    def send(self, command, data=b""):
        command.data_size = len(data)
        self.runner.commands.append(events.Payload(command, memoryview(data)) if data else command)

    def request(self, command, check=None, data=b""):
        command.id = command.id or next(self._ids)
        self.awaited[command.id] = check or self._check_success
        self.send(command, data)
        return command.id

    def compile(self, name):
        def loaded(reply, _):
            self._check_success(reply, _)
            if reply.HasField("compiled"):
                self.programs[name] = reply.id

        self.request(Command(compile=Compile()), loaded, name.encode())

    def upload(self, spec, value, device=0, chunks=1):
        id = self._new(self._type(spec, device), lambda: value)
        data = array_of(spec, value).tobytes()
        size = len(data) // chunks
        request = Upload(spec=spec.to_wire(), memory=device)
        self.send(Command(id=id, upload=request, more_size=len(data) - size), data[:size])
        for start in range(size, len(data), size):
            more = len(data) - start - size
            self.send(Command(id=id, chunk=Empty(), more_size=more), data[start : start + size])
        return id

    def declare(self, spec):
        promise = [FAILED]
        id = self._new(self._type(spec, 0), lambda: promise[0])
        self.promises[id] = promise
        self.send(Command(id=id, declare=Declare(spec=spec.to_wire())))
        return id

    def attach(self, id, value):
        promise, spec = self.promises.pop(id), self.tensors[id].type.spec
        promise[0] = value
        self._known.clear()
        self.attaching.add(id)

        def attached(reply, _):
            self._check_success(reply, _)
            self.attaching.remove(id)
            if reply.HasField("failure"):  # so the tensor may still be pending
                promise[0], self.promises[id] = FAILED, promise
                self._known.clear()
                self.fail(id)

        command = Command(attach=Attach(tensor=id, spec=spec.to_wire()))
        self.request(command, attached, array_of(spec, value).tobytes())

    def fail(self, id):
        del self.promises[id]
        self.send(Command(id=id, fail=Fail(failure=errors.to_wire(errors.Aborted("given up")))))

    def copy(self, source, device):
        value = self.tensors[source]
        id = self._new(self._type(value.type.spec, device), value.get)
        self.send(Command(id=id, copy=Copy(tensor=source, memory=device)))
        return id

    def execute(self, name, inputs, thread=0, keep=False):
        """A callback answers with the id of its execution's completion."""
        executable, first = self.world.worker.programs[name], next(self._ids)
        values = [self.tensors[id] for id in inputs]
        request = Execute(executable=self.programs[name], inputs=inputs, lane=thread)
        answers = []
        if executable.callbacks:
            request.completion = next(self._ids)
            self.awaited[request.completion] = lambda *_: None
            answers.append(request.completion)

        def compute(position):
            given = [value.get() for value in values]
            if FAILED in given or executable.fails:
                return FAILED
            return executable.compute(given + answers)[position]

        if keep:
            request.keep.append(0)
        for position in () if keep else executable.donated:
            del self.tensors[inputs[position]]
        for position, type in enumerate(executable.output_types):
            self.tensors[first + position] = Value(
                type, lambda at=position: compute(at), self._known
            )
        self.send(Command(id=first, execute=request))
        self.called_back += [[thread, answers[0], False]] if answers else []
        return first

    def fetch(self, id):
        value = self.tensors[id]

        def check(reply, arrays):
            if not reply.HasField("failure"):
                assert int(arrays[0].flat[0]) == value.get()
            elif not self._is_excused(reply.failure):
                assert value.get() is FAILED, reply.failure

        return self.request(Command(fetch=Fetch(tensor=id)), check)

    def release(self, *ids):
        for id in ids:
            del self.tensors[id]
            self.promises.pop(id, None)
        self.send(Command(nothing=Empty(), release=ids))

    def open_variable(self, name):
        request = OpenVariable(name=name, spec=SCALAR.to_wire())
        self.send(Command(id=(id := next(self._ids)), op=OpCommand(open_variable=request)))
        return id

    def update(self, variable, tensor, action=Access.ACTION_ASSIGN_ADD):
        operation = Operation(access=Access(variable=variable, action=action))
        request = OpCommand(run=Run(operation=operation, inputs=[tensor]))
        self.send(Command(id=next(self._ids), op=request))

    def sync(self):
        def note(reply, _):
            self.failures += reply.op.failures

        return self.request(Command(op=OpCommand(sync=Sync())), note)

    def answer(self):
        id, question = self.questions.pop(0)
        data = array_of(SCALAR, question.request).tobytes()
        self.send(Command(id=id, callback_result=CallbackResult()), data)

    def goodbye(self):
        self.runner.commands.append(events.Goodbye())

    # What the runner calls

    def receive(self, reply, arrays):
        assert reply.id in self.awaited, f"a second reply, or one to nothing: {reply}"
        self.replies[reply.id] = reply
        self.awaited.pop(reply.id)(reply, arrays)

    def asked(self, id, question):
        (entry,) = (each for each in self.called_back if each[1] == question.request)
        later = [each for each in self.called_back if each[0] == entry[0] and each[1] >= entry[1]]
        assert not any(each[2] for each in later), "a thread's callbacks ran twice, or out of order"
        entry[2] = True
        self.questions.append((id, question))

    def ended(self, reason):
        self.has_ended = True
        assert reason is None or isinstance(reason, self.excuses), reason

    def _check_success(self, reply, _):
        assert not reply.HasField("failure") or self._is_excused(reply.failure), reply.failure

    def _is_excused(self, failure):
        error = errors.from_wire(failure)
        return isinstance(error, self.excuses) or "the server gave up on it" in failure.message

    def _type(self, spec, device):
        return tensor_type(spec, self.world.worker.memories[device])

    def _new(self, type, compute):
        self.tensors[id := next(self._ids)] = Value(type, compute, self._known)
        return id
