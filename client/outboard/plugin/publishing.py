"""`outboard.publish` and `outboard.attach`, for trees of JAX arrays."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.layout import Format, Layout
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from outboard.plugin import backend, callback_errors, calls, jax_internals
from outboard.publishing import requests, structure
from outboard.publishing.structure import Node, Position, exact_key
from outboard_proto import dtypes
from outboard_proto.errors import Error, FailedPrecondition, InvalidArgument
from outboard_proto.shapes import TensorSpec
from outboard_proto.v1.publications_pb2 import Publication

_REGISTRY = jax.tree_util.default_registry


def publish(name: str, tree: Any, share: bool, persist: bool) -> None:
    requests.check_name(name)
    writer = _Writer(server := _server())
    with jax.enable_x64(True):  # or JAX would narrow what it uploads
        text = writer.write(tree)
    try:
        requests.publish(server.client.stream, name, writer.tensors, text, share, persist)
    except Error as error:
        callback_errors.mark_reported(error)
        raise


def attach(name: str | os.PathLike[str], owner: str | None, checkpoint: bool, like: Any) -> Any:
    server = _server()
    with requests.opened(server.client.stream, name, owner, checkpoint) as (snapshot, publication):
        reader = _Reader(publication, server, snapshot)
        return reader.read(None if like is None else functools.partial(reader.fill, like, ()))


def unpublish(name: str) -> None:
    requests.delete(_server().client.stream, requests.check_name(name))


def _server() -> backend.Server:
    jax.devices()
    if backend.server is None:
        raise FailedPrecondition(
            "JAX is not using an Outboard server; set OUTBOARD_ADDRESS, or call outboard.use"
        )
    return backend.server


def _one_level(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """A node's children, each after its key, and its treedef. A leaf has none."""
    calls_made = iter([False])
    pairs, treedef = jax.tree.flatten_with_path(value, lambda _: next(calls_made, True))
    return [(_key(path[0]), child) for path, child in pairs if path], treedef


def _key(entry: Any) -> Any:
    match entry:
        case jax.tree_util.DictKey():
            return entry.key
        case jax.tree_util.SequenceKey():
            return Position(entry.idx)
        case jax.tree_util.FlattenedIndexKey():
            return Position(entry.key)
    return jax.tree_util.keystr((entry,), simple=True)


def _describe(keys: Sequence[Any]) -> str:
    if keys and all(isinstance(key, Position) for key in keys):
        return f"a sequence of {len(keys)}"
    return f"the keys [{', '.join(sorted(map(repr, keys)))}]"


class _Writer(structure.Writer):
    def __init__(self, server: backend.Server) -> None:
        super().__init__()
        self._server = server
        self._alive: list[jax.Array] = []  # their ids must last until the server has them

    def custom(self, value: Any) -> tuple[list[tuple[Any, Any]], Any] | None:
        children, treedef = _one_level(value)
        return None if (data := treedef.node_data()) is None else (children, data[1])

    def array(self, value: Any, path: Sequence[str]) -> Node | None:
        where = f"the array at {'/'.join(path)!r}" if path else "the array"
        if isinstance(value, jax.core.Tracer):
            raise InvalidArgument(f"{where} is being traced; publish outside jit and grad")
        if not isinstance(value, jax.Array | np.ndarray | np.generic | complex):
            return None
        if isinstance(value, jax.Array) and value.is_deleted():
            raise InvalidArgument(f"{where} has been deleted or donated")
        node: Node = {}
        if jax.numpy.issubdtype(getattr(value, "dtype", complex), jax.dtypes.prng_key):
            node["key"] = str(jax.random.key_impl(value))  # type: ignore[arg-type]
            value = jax.random.key_data(value)  # type: ignore[arg-type]
        if not isinstance(value, jax.Array | complex):
            value = value.astype(_stored_dtype(value.dtype, where), copy=False)
        array = self._on_server(value)
        self._alive.append(array)
        node |= {"weak": array.weak_type, "committed": array.committed}
        shards = array.addressable_shards
        node["variables"] = [
            self.variable(path, calls.share(shard.data), _suffix(array, index))
            for index, shard in enumerate(shards)
        ]
        if len(shards) > 1:
            node["shape"] = list(array.shape)
            node["starts"] = [[axis.start or 0 for axis in shard.index] for shard in shards]
            node["devices"] = [shard.device.id for shard in shards]
        if isinstance(array.sharding, NamedSharding):
            node["mesh"], node["spec"] = _mesh_node(array.sharding.mesh), list(array.sharding.spec)
        return node

    def _on_server(self, value: Any) -> Any:
        """An array of this session, laid out as an attached array is taken to be."""
        remote = self._server.backend
        if not isinstance(value, jax.Array) or next(iter(value.devices())).client is not remote:
            with jax.default_device(remote.devices()[0]):
                return jax.device_put(np.asarray(value) if isinstance(value, jax.Array) else value)
        array: Any = value
        shape = array.sharding.shard_shape(array.shape)
        default = remote.get_default_layout(array.dtype, shape, remote.devices()[0])
        if jax_internals.pjrt_layout(array) == default:
            return array
        return jax.device_put(array, Format(Layout.from_pjrt_layout(default), array.sharding))


def _stored_dtype(dtype: Any, where: str) -> Any:
    try:
        return dtypes.parse(dtype)
    except InvalidArgument as error:
        raise InvalidArgument(f"{where} cannot be published: {error}") from None


def _suffix(array: jax.Array, shard: int) -> str:
    """The plain name is for a variable that holds the whole array."""
    return "" if array.is_fully_replicated and not shard else f"#{shard}"


def _mesh_node(mesh: Any) -> Node:
    types = [each.name for each in mesh.axis_types]
    return {"devices": mesh.device_ids.tolist(), "axes": list(mesh.axis_names), "types": types}


class _Reader(structure.Reader):
    def __init__(self, publication: Publication, server: backend.Server, snapshot: int) -> None:
        super().__init__(publication)
        self._client, self._snapshot = server.client, snapshot
        self._devices = {device.id: device for device in server.backend.devices()}

    def custom(self, node: Node, children: list[Any]) -> Any:
        if (kind := structure.find_type(node)) is None or "extra" not in node:
            return self.opaque(node)
        leaf: Any = jax.tree.structure(0)
        treedef = type(leaf).from_node_data_and_children(
            _REGISTRY, (kind, self.node(node["extra"])), [leaf] * len(children)
        )
        return treedef.unflatten(children)

    def opaque(self, node: Node) -> Any:
        raise FailedPrecondition(
            f"{self.publication.name!r} holds a {'.'.join(node['type'])}, which this program has "
            "not imported, or which its arrays alone cannot rebuild; pass a tree of that "
            "structure as `like`, such as jax.eval_shape(init)"
        )

    def fill(self, like: Any, path: tuple[str, ...], node: Node) -> Any:
        """The stored values in a template's nodes, matched by their keys."""
        # JAX cannot flatten a dict whose keys do not sort, such as 1 and "1".
        children, treedef = (list(like.items()), None) if type(like) is dict else _one_level(like)
        is_leaf = treedef is not None and treedef.node_data() is None
        if "children" not in node or is_leaf:
            return self._fill_leaf(like, path, node, is_leaf)
        nodes = self._match([key for key, _ in children], path, node)
        values = [
            self.fill(child, (*path, str(key)), stored)
            for (key, child), stored in zip(children, nodes, strict=True)
        ]
        if treedef is None:
            return dict(zip(like, values, strict=True))
        return treedef.unflatten(values)

    def _match(self, wanted: list[Any], path: tuple[str, ...], node: Node) -> list[Node]:
        """The node's children, in the order of a template's keys."""
        keys = self.keys(node)
        if keys is None:  # keys that are not plain, or an older client's
            keys, wanted = node["labels"], list(map(str, wanted))
        stored = dict(zip(map(exact_key, keys), node["children"], strict=True))
        if len(stored) < len(keys):
            raise self._mismatch(path, f"{_describe(keys)}, which repeat,", "to match by key")
        if len(wanted) != len(stored) or set(map(exact_key, wanted)) != stored.keys():
            raise self._mismatch(path, _describe(keys), _describe(wanted))
        return [stored[exact_key(key)] for key in wanted]

    def _fill_leaf(self, like: Any, path: tuple[str, ...], node: Node, is_leaf: bool) -> Any:
        if node["kind"] == "opaque":
            return like
        value = self.node(node)
        is_array = hasattr(like, "shape") and hasattr(like, "dtype")
        if (
            "children" in node
            or not (is_leaf or value is like)
            or (is_array and not isinstance(value, jax.Array | int | float))
        ):
            raise self._mismatch(path, f"a {type(value).__name__}", f"a {type(like).__name__}")
        if tuple(getattr(like, "shape", np.shape(value))) != np.shape(value):
            raise self._mismatch(path, f"the shape {np.shape(value)}", f"{like.shape}")
        if is_array and not _has_dtype(value, like.dtype):
            has = f"the dtype {value.dtype}" if node["kind"] == "array" else f"the number {value}"
            raise self._mismatch(path, has, f"{like.dtype}")
        return value

    def _mismatch(self, path: Sequence[str], stored: str, wanted: str) -> InvalidArgument:
        where = f" at {'/'.join(path)!r}" if path else ""
        return InvalidArgument(
            f"{self.publication.name!r} has {stored:.300}{where}, but `like` has {wanted:.300}"
        )

    def array(self, node: Node) -> Any:
        is_weak, is_committed = node.get("weak", False), node.get("committed", False)
        shards = [self._shard(name, is_weak, is_committed) for name in node["variables"]]
        shape = tuple(node.get("shape", shards[0].shape))
        ids = [shard.device.id for shard in shards]
        mesh_ids = np.ravel(node["mesh"]["devices"]).tolist() if "mesh" in node else []
        array: Any
        with jax.enable_x64(True):
            if sorted(mesh_ids) == sorted(ids) and ids == node.get("devices", ids):
                sharding = self._sharding(node, shards[0].sharding.memory_kind)
                array = jax.make_array_from_single_device_arrays(shape, sharding, shards)
            else:
                array = _joined(shape, shards, node.get("starts", ()))
        # As with any array from outside, unless the program has turned 64-bit types on.
        if (dtype := jax.dtypes.canonicalize_dtype(array.dtype)) != array.dtype:
            with jax.enable_x64(True):
                array = jax_internals.convert_element_type(
                    array, np.dtype(dtype), weak_type=is_weak
                )
        return jax.random.wrap_key_data(array, impl=node["key"]) if "key" in node else array

    def _sharding(self, node: Node, memory_kind: str) -> NamedSharding:
        mesh = node["mesh"]
        devices = np.vectorize(self._devices.__getitem__, [object])(mesh["devices"])
        types = tuple(AxisType[name] for name in mesh["types"])
        spec = [tuple(axis) if isinstance(axis, list) else axis for axis in node["spec"]]
        return NamedSharding(
            Mesh(devices, tuple(mesh["axes"]), types), PartitionSpec(*spec), memory_kind=memory_kind
        )

    def _shard(self, name: str, is_weak: bool, is_committed: bool) -> Any:
        stored = self.publication.arrays[position := self.positions[name]]
        spec, memory = (
            TensorSpec.from_wire(stored.spec),
            self._client.platform.memories[stored.memory],
        )
        device = self._devices[memory.device_id]
        is_committed |= stored.memory != 0
        aval = jax.core.ShapedArray(spec.known_shape, spec.dtype, is_weak)
        sharding = jax_internals.SingleDeviceSharding(device, memory_kind=memory.kind)
        # JAX makes an array only by uploading one, so this one stands in, and takes no memory.
        nothing = np.broadcast_to(np.zeros((), spec.dtype), spec.known_shape)
        read = functools.partial(requests.read_command, snapshot=self._snapshot, position=position)
        with self._client.instead_of_uploading(read):
            return jax_internals.batched_device_put(
                aval, sharding, [nothing], [device], is_committed, enable_x64=True
            )


def _has_dtype(value: Any, dtype: Any) -> bool:
    """As JAX sees it: a number fits any dtype of its kind, and 64-bit types may be off."""
    if isinstance(dtype, np.dtype) and not dtype.isnative:
        dtype = dtype.newbyteorder()
    wanted = jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)
    if isinstance(value, jax.Array):
        return bool(value.dtype == wanted)
    return isinstance(wanted, np.dtype) and jax.numpy.result_type(value, wanted) == wanted


def _joined(shape: tuple[int, ...], shards: list[Any], starts: Sequence[Sequence[int]]) -> Any:
    """One array on one device, for shards whose mesh the server does not have."""
    if shards[0].shape == shape:
        return shards[0]
    whole = jax.numpy.zeros(shape, shards[0].dtype, device=shards[0].device)
    place = jax.jit(jax.lax.dynamic_update_slice, donate_argnums=0)
    for shard, start in zip(shards, starts, strict=True):
        whole = place(whole, jax.device_put(shard, whole.device), start)
    return whole
