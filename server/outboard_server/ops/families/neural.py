"""Activations, softmax and losses."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from outboard_proto.shapes import PartialShape, TensorSpec
from outboard_server.ops import rules
from outboard_server.ops.attributes import Attribute, Kind
from outboard_server.ops.definition import Array, Family, Input, Lowering, Operands, Trait
from outboard_server.ops.dtype_sets import FLOAT, INDEX, NUMBER, REAL, DTypes

family = Family("Activations and losses")


def _activation(
    name: str, summary: str, function: Callable[[Array], Array], dtypes: DTypes = FLOAT
) -> None:
    family.define(name, summary, "features", rules.unchanged, dtypes=dtypes, outputs="activations")(
        lambda op, x: function(x)
    )


def _relu(x: Array) -> Array:
    return jnp.where(x <= 0, 0, x)


_activation("Relu", "max(x, 0).", _relu, REAL)
_activation("Relu6", "min(max(x, 0), 6).", lambda x: jnp.where(x >= 6, 6, _relu(x)), REAL)
_activation("Elu", "x above 0, and exp(x) - 1 below.", jax.nn.elu)
_activation("Selu", "Elu, scaled to keep the mean and variance.", jax.nn.selu)
_activation("Softplus", "log(1 + exp(x)).", jax.nn.softplus)
_activation("Softsign", "x / (1 + abs(x)).", jax.nn.soft_sign)


@family.define(
    "LeakyRelu",
    "x above 0, and alpha * x below.",
    "features",
    rules.unchanged,
    Attribute("alpha", Kind.FLOAT, 0.2),
    dtypes=FLOAT,
    outputs="activations",
)
def _leaky_relu(op: Lowering, x: Array) -> Array:
    return jnp.where(x > 0, x, op.alpha * x)


def _channel_axis(op: Operands) -> int:
    return 1 if op.data_format == "NCHW" else -1


def _bias_rule(op: Operands, value: TensorSpec, bias: TensorSpec) -> PartialShape:
    rules.at_least("value", value.shape, 2)
    (length,) = rules.ranked("bias", bias.shape, 1)
    if value.shape is None:
        return None
    axis = _channel_axis(op) % len(value.shape)
    channels = rules.equal("the channels and the bias's length", value.shape[axis], length)
    return rules.replaced(value.shape, axis, channels)


@family.define(
    "BiasAdd",
    "Adds a vector along the channel axis.",
    "value bias",
    _bias_rule,
    Attribute("data_format", Kind.STRING, "NHWC", ("NHWC", "NCHW")),
    dtypes=NUMBER,
)
def _bias_add(op: Lowering, value: Array, bias: Array) -> Array:
    axis = _channel_axis(op) % value.ndim
    return value + jax.lax.broadcast_in_dim(bias, value.shape, [axis])


def _softmax_rule(op: Operands, logits: TensorSpec) -> PartialShape:
    rules.at_least("logits", logits.shape, 1)
    return logits.shape


def _softmax(name: str, summary: str, function: Callable[[Array], Array]) -> None:
    family.define(name, summary, "logits", _softmax_rule, dtypes=FLOAT, outputs=name.lower())(
        lambda op, x: function(x) if x.size else x
    )


_softmax("Softmax", "exp(x) / sum(exp(x)) along the last axis.", jax.nn.softmax)
_softmax("LogSoftmax", "The logarithm of Softmax, without its underflow.", jax.nn.log_softmax)


def _dense_rule(op: Operands, features: TensorSpec, labels: TensorSpec) -> list[PartialShape]:
    shape = rules.broadcast(features.shape, labels.shape)
    batch, classes = rules.ranked("features and labels, broadcast,", shape, 2)
    return [(batch,), (batch, classes)]


@family.define(
    "SoftmaxCrossEntropyWithLogits",
    "Each row's cross entropy with a distribution, and softmax(features) - labels.",
    "features labels",
    _dense_rule,
    dtypes=FLOAT,
    outputs="loss backprop",
)
def _cross_entropy(op: Lowering, features: Array, labels: Array) -> list[Array]:
    features, labels = jnp.broadcast_arrays(features, labels)
    logs = jax.nn.log_softmax(features) if features.size else features
    return [-(labels * logs).sum(-1), jnp.exp(logs) - labels]


def _sparse_rule(op: Operands, features: TensorSpec, labels: TensorSpec) -> list[PartialShape]:
    rows, classes = rules.ranked("features", features.shape, 2)
    rules.require(classes != 0, "there must be at least one class")
    batch = rules.equal("the batch sizes", rows, *rules.ranked("labels", labels.shape, 1))
    return [(batch,), (batch, classes)]


@family.define(
    "SparseSoftmaxCrossEntropyWithLogits",
    "Each row's cross entropy with a class number, and that loss's gradient.",
    ["features", Input("labels", INDEX)],
    _sparse_rule,
    dtypes=FLOAT,
    outputs="loss backprop",
    traits=Trait.CHECKS,
)
def _sparse_cross_entropy(op: Lowering, features: Array, labels: Array) -> list[Array]:
    classes = features.shape[1]
    chosen = op.check_range("labels", labels, classes)[:, None] == jnp.arange(classes)
    logs = jax.nn.log_softmax(features)
    # A product would give NaN for the other classes' logits of -inf.
    return [-jnp.where(chosen, logs, 0).sum(-1), jnp.exp(logs) - chosen.astype(logs.dtype)]


@family.define("L2Loss", "sum(t * t) / 2.", "t", lambda op, t: (), dtypes=FLOAT)
def _l2_loss(op: Lowering, t: Array) -> Array:
    return (t * t).sum() / 2
