"""Random ops. Each draws from `op.key`, which differs from call to call."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from outboard_proto.shapes import PartialShape, TensorSpec
from outboard_server.ops import rules
from outboard_server.ops.attributes import Attribute, Kind
from outboard_server.ops.definition import Array, Family, Lowering, Operands, Trait, static
from outboard_server.ops.dtype_sets import FLOAT, INDEX, INT64

family = Family("Random")

_SEEDS = (Attribute("seed", Kind.INT, 0), Attribute("seed2", Kind.INT, 0))
_RANDOM = Trait.RANDOM | Trait.NO_GRADIENT


def _distribution(name: str, summary: str, draw: Callable[[Lowering], Array]) -> None:
    family.define(
        name,
        summary,
        [static("shape", Kind.SHAPE, ())],
        lambda op: TensorSpec(rules.given_shape("shape", op.shape), op.dtype),
        Attribute("dtype", Kind.DTYPE, allowed=FLOAT),
        *_SEEDS,
        traits=_RANDOM,
    )(draw)


def _widely(sample: Callable[..., Array], *bounds: float) -> Callable[[Lowering], Array]:
    # Drawn in half width, a normal distribution would have coarse steps and short tails.
    return lambda op: sample(
        op.key, *bounds, op.result_shape, jnp.promote_types(op.dtype, np.float32)
    ).astype(op.dtype)


_distribution(
    "RandomUniform",
    "Uniform numbers in [0, 1).",
    lambda op: jax.random.uniform(op.key, op.result_shape, op.dtype),
)
_distribution(
    "RandomStandardNormal", "Normal numbers of mean 0 and variance 1.", _widely(jax.random.normal)
)
_distribution(
    "TruncatedNormal",
    "Standard normal numbers that lie between -2 and 2.",
    _widely(jax.random.truncated_normal, -2.0, 2.0),
)


def _uniform_int_rule(op: Operands, low: TensorSpec, high: TensorSpec) -> PartialShape:
    rules.ranked("minval", low.shape, 0)
    rules.ranked("maxval", high.shape, 0)
    return rules.given_shape("shape", op.shape)


@family.define(
    "RandomUniformInt",
    "Uniform integers in [minval, maxval).",
    [static("shape", Kind.SHAPE), "minval", "maxval"],
    _uniform_int_rule,
    *_SEEDS,
    dtypes=INDEX,
    traits=_RANDOM | Trait.CHECKS,
)
def _uniform_int(op: Lowering, low: Array, high: Array) -> Array:
    if 0 not in op.result_shape:
        op.check(low < high, "minval {} must be less than maxval {}".format, low, high)
    return jax.random.randint(op.key, op.result_shape, low, high, low.dtype)


@family.define(
    "RandomShuffle",
    "Shuffles along the first axis.",
    "value",
    rules.unchanged,
    *_SEEDS,
    traits=_RANDOM,
)
def _shuffle(op: Lowering, x: Array) -> Array:
    return jax.random.permutation(op.key, x) if x.ndim and x.size else x


def _multinomial_rule(op: Operands, logits: TensorSpec) -> TensorSpec:
    batch, classes = rules.ranked("logits", logits.shape, 2)
    rules.require(classes != 0, "there must be at least one class")
    rules.require((classes or 0) < 2**31, f"{classes} classes are too many")
    return TensorSpec((batch, rules.count("num_samples", op.num_samples)), op.output_dtype)


@family.define(
    "Multinomial",
    "Class numbers, drawn for each row with the probabilities softmax(logits).",
    ["logits", static("num_samples", Kind.INT)],
    _multinomial_rule,
    *_SEEDS,
    Attribute("output_dtype", Kind.DTYPE, INT64, INDEX),
    dtypes=FLOAT,
    traits=_RANDOM,
)
def _multinomial(op: Lowering, logits: Array) -> Array:
    if 0 in op.result_shape:
        return op.zeros()
    # Searching the running sum needs memory for samples + classes, not for their product.
    wide = logits.astype(jnp.promote_types(logits.dtype, np.float32))
    sums = jnp.cumsum(jax.nn.softmax(wide), -1)
    points = (1 - jax.random.uniform(op.key, op.result_shape, sums.dtype)) * sums[:, -1:]
    return jax.vmap(jnp.searchsorted)(sums, points).astype(op.output_dtype)
