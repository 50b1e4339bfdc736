"""A running regression of each episode's return and features on its latent and context."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from manyways.core.binned_means import scale_context
from manyways.core.latents import split_half_axes
from manyways.core.method import Setup
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import EPSILON
from manyways.numerics.stored_keys import stored_keys

# In episodes. The intercept is almost unpenalized, so that a large constant offset does not leak into the slopes.
_RIDGE = 0.3
_INTERCEPT_RIDGE = 1e-6
_MAX_BLOCK_ROWS = 128


def build_regression_inputs(
    latent: Float[AnyArray, "batch latent"], context: Float[AnyArray, "batch contexts"] | None, setup: Setup
) -> Float[Array, "batch inputs"]:
    """Return [1, e, e^2, scaled context] for the half-axis coordinates e. `context=None` is the middle of its range."""
    half_axes = split_half_axes(jnp.asarray(latent))
    batch_size = len(half_axes)
    scaled = jnp.zeros((batch_size, len(setup.contexts))) if context is None else scale_context(context, setup.contexts)
    return jnp.concatenate([jnp.ones((batch_size, 1)), half_axes, half_axes**2, scaled], -1)


@stored_keys("gram", "cross_moments", "squared_errors", "coefficients")
class EpisodeRegression(NamedTuple):
    """Ridge regression of outputs y on inputs x, from sums in which old episodes decay."""

    gram: Float[AnyArray, "inputs inputs"]  # the sum of x^T x
    cross_moments: Float[AnyArray, "inputs outputs"]  # the sum of x^T y
    squared_errors: Float[AnyArray, " outputs"]
    coefficients: Float[AnyArray, "inputs outputs"]

    @classmethod
    def initialize(cls, setup: Setup, output_size: int) -> "EpisodeRegression":
        input_size = 1 + 4 * setup.latents.size + len(setup.contexts)
        return cls(
            gram=np.zeros((input_size, input_size), np.float32),
            cross_moments=np.zeros((input_size, output_size), np.float32),
            squared_errors=np.zeros(output_size, np.float32),
            coefficients=np.zeros((input_size, output_size), np.float32),
        )

    @property
    def residual_std(self) -> Float[Array, " outputs"]:
        """The standard deviation between episodes with the same latent and context."""
        episode_count = self.gram[0, 0]
        return jnp.sqrt(self.squared_errors / (episode_count + EPSILON))

    @property
    def output_means(self) -> Float[AnyArray, " outputs"]:
        return self.cross_moments[0] / (self.gram[0, 0] + EPSILON)

    def update(
        self,
        inputs: Float[Array, "batch inputs"],
        outputs: Float[Array, "batch outputs"],
        ended: Bool[Array, " batch"],
        decay: Float[Array, ""],
    ) -> "EpisodeRegression":
        """Multiply the sums by `decay`, add the rows where `ended` is set, and solve again."""
        inputs = jnp.where(ended[:, None], inputs, 0)
        outputs = jnp.where(ended[:, None], outputs, 0)
        gram = decay * self.gram + _sum_outer_products(inputs, inputs)
        cross_moments = decay * self.cross_moments + _sum_outer_products(inputs, outputs)
        ridge = np.diag(np.array([_INTERCEPT_RIDGE] + [_RIDGE] * (len(gram) - 1), np.float32))
        coefficients = jnp.linalg.solve(gram + ridge, cross_moments)
        squared_errors = decay * self.squared_errors + ((outputs - inputs @ coefficients) ** 2).sum(0)
        return EpisodeRegression(gram, cross_moments, squared_errors, coefficients)

    def predict(self, inputs: Float[Array, "batch inputs"]) -> Float[Array, "batch outputs"]:
        return inputs @ self.coefficients


def _sum_outer_products(left: Float[Array, "batch m"], right: Float[Array, "batch n"]) -> Float[Array, "m n"]:
    """Return left^T right. XLA splits one long product among its threads, so its rounding depends on the core count."""
    block_count = math.ceil(len(left) / _MAX_BLOCK_ROWS)
    padding = ((0, block_count * _MAX_BLOCK_ROWS - len(left)), (0, 0))
    left, right = (jnp.pad(rows, padding).reshape(block_count, _MAX_BLOCK_ROWS, -1) for rows in (left, right))
    return jnp.einsum("bki,bkj->bij", left, right).sum(0)
