"""Commands that build functions and ask about them.

Inference takes as long as a callee is large, so the work is done in the background: each trace's
in a lane of its own. Ids are looked up first, on the stream, where they cannot have been released.
"""

from __future__ import annotations

import reprlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from outboard_proto import dtypes, shapes
from outboard_proto.errors import Error, InvalidArgument, ResourceExhausted
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.ops_pb2 import FindConnected, OpReply, ShowFunction, TraceStep
from outboard_server import graphs
from outboard_server.eager import routines
from outboard_server.eager.execution import as_error
from outboard_server.eager.objects import Objects, check_name
from outboard_server.eager.requests import Requests
from outboard_server.eager.routines import Routine
from outboard_server.eager.variables import Handle

if TYPE_CHECKING:
    from outboard_server.session import Session

MAX_SESSION_NODES = 10 * graphs.MAX_SIZE
"""In all of a session's functions together."""


@dataclass(eq=False)
class Trace:
    builder: graphs.Builder = field(default_factory=graphs.Builder)
    failure: Error | None = None
    """Of a step that had no reply."""


Step = Callable[[graphs.Builder], OpReply]


class TraceCommands:
    def __init__(self, session: Session, objects: Objects, requests: Requests) -> None:
        self._session = session
        self._objects = objects
        self._requests = requests
        self._sizes: dict[Routine, int] = {}

    def begin(self, id: int) -> None:
        self._objects.claim(id)
        try:
            self._objects.add(id, "trace", Trace())
        except Error as error:
            self._objects.add_failed(id, error)

    def forget(self, function: Routine) -> None:
        self._sizes.pop(function, None)

    def clear(self) -> None:
        self._sizes.clear()

    def step(self, id: int, request: TraceStep) -> None:
        if request.HasField("finish"):
            self._objects.claim(id)
        try:
            trace = self._objects.get(request.trace, "trace", Trace)
        except Error as error:
            if id:
                self._requests.refuse(id, error)
            return
        try:
            self._session.background.check_room()
        except Error as error:
            if id:
                self._requests.refuse(id, error)
            else:
                trace.failure = error
            return
        step: Step | Error
        try:
            step = self._prepare(id, request)
        except Error as error:
            step = error

        def take() -> OpReply:
            try:
                if trace.failure is not None:
                    raise trace.failure
                if isinstance(step, Error):
                    raise step
                return step(trace.builder)
            except Exception as fault:
                if not id:
                    trace.failure = as_error("a traced step", fault)
                raise

        self._requests.answer_later(id, take, trace, makes=request.HasField("finish"))

    def _prepare(self, id: int, request: TraceStep) -> Step:
        match request.WhichOneof("kind"):
            case "parameter":
                spec = TensorSpec.from_wire(request.parameter)
                return lambda builder: _specs_of(builder, builder.add_parameter(spec))
            case "set_shape":
                tensor, shape = request.set_shape.tensor, shapes.from_wire(request.set_shape.shape)
                return lambda builder: OpReply(specs=[builder.set_shape(tensor, shape).to_wire()])
            case "node":
                return self._node(request.node)
            case "finish":
                return self._finish(id, request.finish)
        raise InvalidArgument("a trace's step must be a parameter, a node, set_shape or finish")

    def _node(self, request: TraceStep.Node) -> Step:
        operation, inputs = request.operation, request.inputs[:]
        if operation.HasField("gradient"):
            node, outputs = request.forward_node, operation.gradient.outputs[:]
            wanted = operation.gradient.inputs[:]
            if len(inputs) < len(outputs) or len(set(outputs)) < len(outputs):
                raise InvalidArgument("a gradient needs distinct outputs, each with a cotangent")
            cotangents = dict(zip(outputs, inputs[len(inputs) - len(outputs) :], strict=True))

            def add_gradient(builder: graphs.Builder) -> OpReply:
                found = builder.add_gradient(node, cotangents, wanted)
                return _specs_of(builder, *(tensor for tensor in found if tensor is not None))

            return add_gradient
        routine = routines.computation(operation, len(inputs), self._objects)
        if (op := routine.op) is not None:
            return lambda builder: _specs_of(builder, *builder.add_op(op, inputs))
        return lambda builder: _specs_of(builder, *builder.add_call(_graph(routine), inputs))

    def _finish(self, id: int, request: TraceStep.Finish) -> Step:
        name = f"function {reprlib.repr(check_name('the name of a function', request.name))}"
        options = graphs.Options.parse(dict(request.options))
        outputs, reads, writes, keys = request.outputs[:], [], [], set()
        for use in request.variables:
            handle = self._objects.get(use.variable, "variable", Handle)
            if handle.key in keys:
                raise InvalidArgument(f"{name} lists {handle.key} twice")
            keys.add(handle.key)
            if use.HasField("parameter"):
                reads.append((use.parameter, handle))
            if use.HasField("assigned"):
                writes.append(handle)
                outputs.append(use.assigned)
        self._objects.add(id, "function")

        def finish(builder: graphs.Builder) -> OpReply:
            graph = builder.finish(outputs, options)
            positions = {position for position, _ in reads}
            if len(positions) < len(reads) or any(i >= len(graph.parameters) for i in positions):
                raise InvalidArgument(f"each variable of {name} needs a parameter of its own")
            for handle, spec in zip(writes[::-1], graph.output_specs[::-1], strict=False):
                handle.check(spec)
            function = routines.function(name, graph, reads, writes)
            with self._session.lock:
                if sum(self._sizes.values()) + graph.size > MAX_SESSION_NODES:
                    raise ResourceExhausted(
                        f"a session's functions have at most {MAX_SESSION_NODES} nodes together; "
                        "remove some"
                    )
                if self._objects.fill(id, "function", function):
                    self._sizes[function] = graph.size
            return OpReply(
                specs=[spec.to_wire() for spec in graph.output_specs[: function.output_count]],
                positions=function.static,
                draws=bool(function.draws),
            )

        return finish

    def find_connected(self, id: int, request: FindConnected) -> None:
        specs = [TensorSpec(None, dtypes.from_wire(number)) for number in request.dtypes]
        forward = routines.computation(request.gradient.forward, len(specs), self._objects)
        outputs, inputs = request.gradient.outputs[:], request.gradient.inputs[:]
        if len(specs) != (count := forward.input_count + len(forward.reads)):
            raise InvalidArgument(f"{forward.name} has {count} inputs, not {len(specs)}")

        def find() -> OpReply:
            assert forward.graph is not None
            return OpReply(positions=graphs.vjp(forward.graph(specs), outputs, inputs).inputs)

        self._requests.answer_later(id, find)

    def show(self, id: int, request: ShowFunction) -> None:
        graph = _graph(self._objects.get(request.function, "function", Routine))
        optimized = request.optimized
        self._requests.answer_later(
            id, lambda: OpReply(text=str(graphs.optimize(graph) if optimized else graph))
        )


def _graph(function: Routine) -> graphs.Graph:
    assert isinstance(function.identity, graphs.Graph)
    return function.identity


def _specs_of(builder: graphs.Builder, *tensors: int) -> OpReply:
    return OpReply(specs=[builder.spec(tensor).to_wire() for tensor in tensors])
