"""Compiled programs: what clients need to know of them, and running them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from jax._src.interpreters import pxla
from jaxlib import xla_client

from outboard_proto import dtypes, properties, versions
from outboard_proto.errors import InvalidArgument, Unimplemented
from outboard_proto.formats import xla_pb2
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.programs_pb2 import Compiled
from outboard_server.tensors import Buffer, Tensor, tensor_type
from outboard_server.xla.backend import Backend, aval
from outboard_server.xla.errors import translate
from outboard_server.xla.instances import HostCallback, Instance
from outboard_server.xla.options import Options
from outboard_server.xla.programs import Program
from outboard_server.xla.shardings import as_tiles

_TOKEN = TensorSpec((), dtypes.TOKEN)


def compile_program(program: Program, options: Options, backend: Backend) -> Instance:
    """Blocks for as long as XLA takes, without the GIL."""
    instance = Instance(program.callbacks, backend)
    devices = xla_client.DeviceList(tuple(map(backend.device, options.device_ids)))
    try:
        program.check_devices(len(devices))
        instance.loaded = backend.client.compile_and_load(
            program.module, devices, options.for_jaxlib(), instance.stubs
        )
    except Exception as error:
        raise translate(error) from None
    return instance


class Executable:
    """Thread-safe, and shared by every session that compiled the same program."""

    def __init__(
        self,
        instance: Instance,
        program: Program,
        options: Options,
        backend: Backend,
        compile_again: Callable[[], Instance],
    ) -> None:
        self._loaded = loaded = instance.loaded
        self._idle_instances = [instance]
        self._options = options
        self._backend = backend
        self._devices = tuple(loaded.local_devices())
        self.is_sharded = len(self._devices) > 1
        self.callbacks = program.callbacks
        self.has_control_flow = program.has_control_flow

        hlo_bytes = loaded.hlo_modules()[0].as_serialized_hlo_module_proto()
        hlo = xla_pb2.HloModule.FromString(hlo_bytes)
        signature = xla_client.XlaComputation(hlo_bytes).program_shape()
        parameters = [
            _spec(leaf) for shape in signature.parameter_shapes() for leaf in _leaves(shape)
        ]
        results = list(_leaves(signature.result_shape()))
        kinds = loaded.get_output_memory_kinds()[0]
        outputs = list(zip(map(_spec, results), kinds, strict=True))

        self.optimized_program = _with_config(hlo, options)
        self.parameter_count = len(parameters)
        donated = sorted({_parameter(alias) for alias in hlo.input_output_alias.entries})
        self.donated = [
            device * len(parameters) + position
            for device in range(len(self._devices))
            for position in donated
        ]
        self.input_types = [
            tensor_type(spec, backend.memory_of_kind(device.id, device.default_memory().kind))
            for device in self._devices
            for spec in parameters
        ]
        self.output_types = [
            tensor_type(spec, backend.memory_of_kind(device.id, kind))
            for device in self._devices
            for spec, kind in outputs
        ]
        self.spare_tokens = [
            (position, backend.put(np.empty(0, bool), type))
            for position, type in enumerate(self.output_types)
            if type.spec == _TOKEN
        ]
        self._handlers = self._result_handlers()
        # jaxlib 0.10 crashes when it serializes a program that returns a token.
        is_serializable = versions.numbers(backend.jaxlib_version) >= (0, 11) or not any(
            shape.is_token() for shape in results
        )
        self._compile_again = None if is_serializable else compile_again
        self.description = Compiled(
            name=hlo.name,
            fingerprint=loaded.fingerprint or b"",
            device_ids=[device.id for device in self._devices],
            replica_count=options.replica_count,
            partition_count=options.partition_count,
            parameters=[spec.to_wire() for spec in parameters],
            outputs=[
                Compiled.Output(spec=spec.to_wire(), memory_kind=kind, layout=_layout(shape))
                for (spec, kind), shape in zip(outputs, results, strict=True)
            ],
            donated=donated,
            memory_stats=properties.to_wire(_memory_stats(loaded)),
            device_assignment=(
                options.message.executable_build_options.device_assignment.SerializeToString()
            ),
            has_effects=program.has_effects,
            callback_count=len(program.callbacks),
        )

    def _result_handlers(self) -> list[Any] | None:
        """jit's own way to wrap results: three times as fast as taking them apart."""
        if self.is_sharded:
            return None
        handlers = {}
        for type in set(self.output_types):
            assert type.spec is not None and type.memory is not None
            if type.spec.dtype == dtypes.TOKEN:
                return None
            sharding = self._backend.sharding(type.memory)
            handlers[type] = pxla.global_aval_to_result_handler(aval(type.spec), sharding, True)
        return [handlers[type] for type in self.output_types]

    def anonymous_program(self) -> bytes:
        """The optimized program, without the source files of whoever compiled it first."""
        program = xla_pb2.HloModuleWithConfig.FromString(self.optimized_program)
        frames = program.hlo_module.stack_frame_index
        for names in (frames.file_names, frames.function_names):
            names[:] = [f"<shared {number}>" for number in range(len(names))]
        return bytes(program.SerializeToString())

    def cost_analysis(self) -> dict[str, properties.Value]:
        try:
            return dict(self._loaded.cost_analysis())
        except Exception as error:
            raise translate(error) from None

    def check_inputs(self, inputs: Sequence[Tensor]) -> None:
        """XLA compares sizes alone, and would read integers as floats."""
        if [tensor.type for tensor in inputs] == self.input_types:
            return
        for position, (tensor, wanted) in enumerate(zip(inputs, self.input_types, strict=True)):
            assert wanted.spec is not None and wanted.memory is not None
            where = f"input {position % self.parameter_count} of {self.description.name}"
            if aval(tensor.spec) != aval(wanted.spec):
                raise InvalidArgument(f"{where} must be {wanted.spec}, but it is {tensor.spec}")
            if tensor.memory.device_id != wanted.memory.device_id:
                raise InvalidArgument(
                    f"{where} must be on device {wanted.memory.device_id}, "
                    f"but it is on device {tensor.memory.device_id}"
                )

    def run(self, buffers: list[Buffer]) -> list[Buffer]:
        """Dispatch, device by device. Small CPU programs and host callbacks run in this call."""
        try:
            return self._outputs(self._loaded.execute_sharded(self._arguments(buffers)))
        except Exception as error:
            raise translate(error) from None

    def run_tracked(self, buffers: list[Buffer]) -> tuple[list[Buffer], Callable[[], None]]:
        """As `run`, with a function that blocks until the program has ended."""
        return self._run_tracked(self._loaded, buffers)

    def run_with_callbacks(self, buffers: list[Buffer], callback: HostCallback) -> list[Buffer]:
        """Block until the program has ended."""
        try:
            instance = self._idle_instances.pop()
        except IndexError:
            instance = self._another_instance()
        is_idle = not self.is_sharded  # after a failure, other devices may still be running
        try:
            with instance.calling(callback):
                outputs, wait = self._run_tracked(instance.loaded, buffers)
                wait()
            is_idle = True
        finally:
            if is_idle:
                self._idle_instances.append(instance)
        return outputs

    def _another_instance(self) -> Instance:
        if self._compile_again is not None:
            return self._compile_again()
        client, instance = self._backend.client, Instance(self.callbacks, self._backend)
        try:
            instance.loaded = client.deserialize_executable(
                client.serialize_executable(self._loaded),
                xla_client.DeviceList(self._devices),
                self._options.for_jaxlib(),
                instance.stubs,
            )
        except Exception as error:
            raise translate(error) from None
        return instance

    def _run_tracked(
        self, loaded: Any, buffers: list[Buffer]
    ) -> tuple[list[Buffer], Callable[[], None]]:
        try:
            results = loaded.execute_sharded(self._arguments(buffers), with_tokens=True)
            token = results.consume_token()
            outputs = self._outputs(results)
        except Exception as error:
            raise translate(error) from None

        def wait() -> None:
            try:
                token.block_until_ready()
            except Exception as error:
                raise translate(error) from None

        return outputs, wait

    def _arguments(self, buffers: list[Buffer]) -> list[Any]:
        if not self.is_sharded:
            return buffers
        # jaxlib wants one array a parameter, but looks only at its shards.
        return [
            xla_client.ArrayImpl(
                first.aval,
                _replicated(self._devices, first.sharding.memory_kind),
                buffers[position :: self.parameter_count],
                True,
                True,
            )
            for position, first in enumerate(buffers[: self.parameter_count])
        ]

    def _outputs(self, results: Any) -> list[Buffer]:
        if self._handlers is not None:
            outputs: list[Buffer] = results.consume_with_handlers(self._handlers)
            return outputs
        by_output = results.disassemble_into_single_device_arrays()
        return [shard for by_device in zip(*by_output, strict=True) for shard in by_device]


@functools.lru_cache(maxsize=256)
def _replicated(devices: tuple[Any, ...], memory_kind: str) -> Any:
    replicate = xla_client.HloSharding.replicate()
    return xla_client.GSPMDSharding(devices, replicate, memory_kind=memory_kind)


def _parameter(alias: xla_pb2.HloModule.Aliases.Entry) -> int:
    """With tupled arguments, the one parameter's elements are the real parameters."""
    return alias.parameter_shape_index[0] if alias.parameter_shape_index else alias.parameter_number


def _leaves(shape: Any) -> Iterator[Any]:
    if shape.is_tuple():
        for element in shape.tuple_shapes():
            yield from _leaves(element)
    else:
        yield shape


def _spec(shape: Any) -> TensorSpec:
    if shape.is_token():
        return _TOKEN
    if not shape.is_static():
        raise Unimplemented(f"a program's inputs and outputs need static shapes, unlike {shape}")
    return TensorSpec(shape.dimensions(), shape.numpy_dtype())


def _layout(shape: Any) -> str:
    _, brace, layout = str(shape).partition("{")
    return brace + layout if brace else "{}"


def _memory_stats(loaded: Any) -> dict[str, properties.Value]:
    stats = loaded.get_compiled_memory_stats()
    return {name: getattr(stats, name) for name in dir(stats) if name.endswith("_bytes")}


def _with_config(hlo: xla_pb2.HloModule, options: Options) -> bytes:
    """jaxlib does not hand out a module's config, so rebuild the parts that clients read."""
    hlo.spmd_parameters_shardings[:] = list(map(as_tiles, hlo.spmd_parameters_shardings))
    if hlo.HasField("spmd_output_sharding"):
        hlo.spmd_output_sharding = as_tiles(hlo.spmd_output_sharding)
    build = options.message.executable_build_options
    config = xla_pb2.HloModuleConfig(
        entry_computation_layout=hlo.host_program_shape,
        replica_count=options.replica_count,
        num_partitions=options.partition_count,
        use_spmd_partitioning=build.use_spmd_partitioning,
        use_shardy_partitioner=build.use_shardy_partitioner,
        allow_spmd_sharding_propagation_to_output=build.allow_spmd_sharding_propagation_to_output,
        allow_spmd_sharding_propagation_to_parameters=(
            build.allow_spmd_sharding_propagation_to_parameters
        ),
    )
    return bytes(xla_pb2.HloModuleWithConfig(hlo_module=hlo, config=config).SerializeToString())
