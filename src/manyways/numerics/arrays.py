"""Explicit broadcasting and masked reductions."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Shaped

from manyways.numerics.array_types import AnyArray

EPSILON = 1e-20  # added to a denominator that may be exactly 0


def expand_trailing_dims(array: Shaped[AnyArray, "*leading"], target: Shaped[AnyArray, "..."]) -> AnyArray:
    """Append axes of size 1 to `array`, so that it aligns with the leading axes of `target`."""
    return array.reshape(array.shape + (1,) * (target.ndim - array.ndim))


def expand_leading_dims(array: Shaped[AnyArray, "*trailing"], target: Shaped[AnyArray, "..."]) -> AnyArray:
    """Prepend axes of size 1 to `array`, so that it aligns with the trailing axes of `target`."""
    return array.reshape((1,) * (target.ndim - array.ndim) + array.shape)


def masked_mean(values: Float[AnyArray, "..."], valid: Bool[AnyArray, "*batch"]) -> Float[Array, "..."]:
    """Average `values` over its leading `batch` axes, counting only `valid` entries. Return 0 if there are none."""
    batch_axes = tuple(range(valid.ndim))
    total = jnp.where(expand_trailing_dims(valid, values), values, 0).sum(batch_axes)
    return total / jnp.maximum(valid.sum(), 1)
