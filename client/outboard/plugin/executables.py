"""PJRT executables: compiling, describing and serializing them."""

from __future__ import annotations

import functools
import zlib

import numpy as np

from outboard.plugin import _edge, abi, xla_flags
from outboard.plugin.answers import Answers
from outboard.plugin.client import RemoteClient
from outboard.wire.receivers import Answer
from outboard_proto import errors, framing, properties
from outboard_proto.framing import Array
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.outboard_pb2 import Batch, Command, Reply
from outboard_proto.v1.programs_pb2 import AnalyzeCost, CallbackResult, Compile, Compiled

_MAGIC = b"OUTBOARD-EXECUTABLE-1\n"


class RemoteExecutable:
    """One handle serves as the PJRT_LoadedExecutable and as each of its PJRT_Executables."""

    def __init__(
        self, client: RemoteClient, request: Compile, code: bytes, just_lowered: bool = True
    ) -> None:
        self.client = client
        self.references = 1
        self.deleted = False
        self.id = client.stream.new_ids()
        request.options = xla_flags.with_names(request.options)
        self._request, self._code = request, code
        reply, self.optimized_program = self._compile(just_lowered)
        self.handle = _edge.Handle(client.outbox, self.id)
        self._describe(reply.compiled)
        if reply.compiled.callback_count:
            client.callbacks.keep_a_thread_ready()

    def _compile(self, just_lowered: bool) -> tuple[Reply, memoryview]:
        """One round trip, unless the server's partitioner has questions."""
        stream, callbacks = self.client.stream, self.client.callbacks
        answer = callbacks.compiling[self.id] = Answer()
        try:
            command = Command(id=self.id, compile=self._request)
            stream.send(command, [np.frombuffer(self._code, np.uint8)], answer)
            while (reply := answer.wait_unobserved()).HasField("callback"):
                callbacks.reply(reply.id, functools.partial(self._partition, reply, just_lowered))
        except BaseException:
            stream.release(self.id)
            raise
        finally:
            del callbacks.compiling[self.id]
        return reply, answer.data

    def _partition(self, question: Reply, just_lowered: bool) -> tuple[CallbackResult, list[Array]]:
        from outboard.plugin import partitioning  # needs JAX, which other hosts need not have

        live_code = self._code if just_lowered else b""
        partitioned, code = partitioning.answer(question.callback.partitioning, live_code)
        return CallbackResult(partitioned=partitioned), [np.frombuffer(code, np.uint8)]

    def delete(self) -> None:
        if not self.deleted:
            self.client.stream.release(self.id)
            self.deleted = True

    def cost_analysis(self) -> tuple[int, int]:
        """The number of properties and their address."""
        reply, _ = self.client.stream.request(Command(analyze_cost=AnalyzeCost(executable=self.id)))
        costs = properties.from_wire(reply.properties)
        return len(costs), Answers(self.handle).named_values(costs)

    def serialize(self) -> bytes:
        """The program and its options, never machine code: a server must not load a client's."""
        body = framing.encode(Batch(commands=[Command(compile=self._request)]), [self._code])
        return _MAGIC + _checksum(body) + body

    @classmethod
    def deserialize(cls, client: RemoteClient, data: bytes, options: bytes) -> RemoteExecutable:
        if not data.startswith(_MAGIC):
            raise errors.InvalidArgument(
                "this executable was not serialized through Outboard, and a server never loads "
                "machine code; compile it again, or use jax.export"
            )
        checksum, body = data[len(_MAGIC) : len(_MAGIC) + 4], data[len(_MAGIC) + 4 :]
        if checksum != _checksum(body):
            raise errors.DataLoss("this serialized executable is damaged; compile it again")
        batch, code = framing.decode(Batch, body)
        request = batch.commands[0].compile
        request.options = options or request.options
        return cls(client, request, bytes(code), just_lowered=False)

    def _describe(self, compiled: Compiled) -> None:
        devices, outputs = self.client.devices, compiled.outputs
        specs = [TensorSpec.from_wire(output.spec) for output in outputs]
        patterns = [
            self.client.pattern(spec, devices.memory_indices[id, output.memory_kind], output.layout)
            for id in compiled.device_ids
            for spec, output in zip(specs, outputs, strict=True)
        ]
        donates = bytearray(len(compiled.parameters))
        for position in compiled.donated:
            donates[position] = True
        tracked = compiled.has_effects or compiled.callback_count > 0
        self.handle.describe_execution(
            len(compiled.device_ids),
            patterns,
            bytes(donates),
            tracked,
            compiled.bytes_added,
            compiled.bytes_at_peak,
        )

        stats = properties.from_wire(compiled.memory_stats)
        kinds = [output.memory_kind.encode() for output in outputs]
        shapes = [spec.known_shape for spec in specs]
        count = len(outputs)
        answers = Answers(self.handle)
        array = answers.array
        answers.handles(
            "LoadedExecutable_AddressableDevices", [devices.by_id[id] for id in compiled.device_ids]
        )
        answers.serialized("LoadedExecutable_GetDeviceAssignment", compiled.device_assignment)
        answers.serialized("Executable_GetCompileOptions", self._request.options)
        answers.text("LoadedExecutable_Fingerprint", compiled.fingerprint)
        answers.text("Executable_Fingerprint", compiled.fingerprint)
        answers.text("Executable_Name", compiled.name)
        answers.fields("Executable_NumReplicas", "N", compiled.replica_count)
        answers.fields("Executable_NumPartitions", "N", compiled.partition_count)
        answers.fields("Executable_NumOutputs", "N", count)
        answers.fields(
            "Executable_SizeOfGeneratedCodeInBytes", "q", stats["generated_code_size_in_bytes"]
        )
        answers.fields(
            "Executable_GetCompiledMemoryStats",
            f"{len(abi.COMPILED_MEMORY_STATS)}q",
            *(stats.get(name, 0) for name in abi.COMPILED_MEMORY_STATS),
        )
        answers.fields(
            "Executable_OutputElementTypes",
            "PN",
            array("i", [output.spec.dtype for output in outputs]),
            count,
        )
        answers.fields(
            "Executable_OutputDimensions",
            "NPP",
            count,
            array("q", [length for shape in shapes for length in shape]),
            array("N", list(map(len, shapes))),
        )
        answers.fields(
            "Executable_OutputMemoryKinds",
            "NPP",
            count,
            array("P", list(map(answers.store, kinds))),
            array("N", list(map(len, kinds))),
        )
        answers.fields(
            "Layouts_Executable_GetOutputLayouts",
            "NP",
            count,
            array("P", [_edge.layout_address(output.layout.encode()) for output in outputs]),
        )


def _checksum(data: bytes) -> bytes:
    return zlib.crc32(data).to_bytes(4, "little")
