"""A reward for making the latent predictable from the features.

Latents with different action distributions can still have equal features, so an action penalty is not enough.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from manyways.core.binned_means import scale_context
from manyways.core.method import Lens, Setup
from manyways.core.transition import Transition
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import EPSILON
from manyways.numerics.stored_keys import stored_keys

_MEMORY_EPISODES = 200
# Hundreds of short episodes can end in one rollout, and a fit to a single rollout is too noisy.
_MIN_DECAY = 0.9
_RIDGE = 1e-3
# In standard deviations of a per-step feature. Smaller differences are not rewarded, however repeatable.
_MIN_RESIDUAL_STD = 0.05
_SINGULAR_VALUE_DAMPING = 0.01  # relative to the largest singular value


@stored_keys("sums", "products", "squares", "coefficients", "directions")
class LatentFeatureRegression(NamedTuple):
    """A running ridge regression of each episode's mean features y on the inputs x = [latent, context, 1]."""

    feature_sums: Float[AnyArray, "agent_slots features"]  # over each slot's unfinished episode
    products: Float[AnyArray, "inputs inputs_and_features"]  # the decayed sum of x^T [x, y]
    squares: Float[AnyArray, " features"]  # the decayed sum of y^2
    coefficients: Float[AnyArray, "inputs features"]
    directions: Float[AnyArray, "latent features"]  # B in `compute_reward`

    @classmethod
    def initialize(cls, setup: Setup) -> "LatentFeatureRegression":
        input_size = setup.latents.size + len(setup.contexts) + 1
        return cls(
            feature_sums=np.zeros((setup.num_agent_slots, setup.features), np.float32),
            products=np.zeros((input_size, input_size + setup.features), np.float32),
            squares=np.zeros(setup.features, np.float32),
            coefficients=np.zeros((input_size, setup.features), np.float32),
            directions=np.zeros((setup.latents.size, setup.features), np.float32),
        )

    def update(self, steps: Transition, lens: Lens) -> "LatentFeatureRegression":
        """Add the episodes that ended in `steps`, and solve the regression again."""
        feature_sums, episode_means = self._accumulate_episode_means(steps, lens)
        inputs = _build_regression_inputs(steps, lens)
        input_size = inputs.shape[1]
        samples = jnp.where(steps.ended[:, None], jnp.concatenate([inputs, episode_means], -1), 0)

        decay = jnp.maximum(jnp.exp(-steps.ended.sum() / _MEMORY_EPISODES), _MIN_DECAY)
        products = decay * self.products + samples[:, :input_size].T @ samples
        squares = decay * self.squares + (samples[:, input_size:] ** 2).sum(0)

        episode_count = products[input_size - 1, input_size - 1] + EPSILON  # the last input is the constant 1
        gram = products[:, :input_size] / episode_count
        cross_moments = products[:, input_size:] / episode_count
        coefficients = jnp.linalg.solve(gram + _RIDGE * np.eye(input_size), cross_moments)

        # Weight each feature by its signal-to-noise ratio in a single episode.
        residual_variance = jnp.maximum(squares / episode_count - (coefficients * cross_moments).sum(0), 0)
        residual_std = jnp.sqrt(residual_variance + _MIN_RESIDUAL_STD**2)[None]
        latent_coefficients = coefficients[: lens.setup.latents.size]
        directions = _normalize_singular_values(latent_coefficients / residual_std) / residual_std
        return LatentFeatureRegression(feature_sums, products, squares, coefficients, directions)

    def compute_reward(self, batch: Transition, lens: Lens) -> Float[Array, " batch"]:
        """Return (phi - m(z)) . (z B), where phi is the step's features and m(z) the regression's prediction.

        Subtracting m(z) centers the reward, so that it favors neither shorter nor longer episodes.
        """
        residual = lens.features(batch) - _build_regression_inputs(batch, lens) @ self.coefficients
        return (residual * (batch.latent @ self.directions)).sum(-1)

    def _accumulate_episode_means(
        self, steps: Transition, lens: Lens
    ) -> tuple[Float[Array, "agent_slots features"], Float[Array, "batch features"]]:
        """Return the new `feature_sums`, and at each step the standardized mean features of its episode so far."""

        def accumulate(sums: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            step_features, episode_step = inputs
            sums = jnp.where(episode_step > 0, sums, 0) + step_features
            return sums, sums / (episode_step + 1)

        features = jnp.where(steps.valid[:, None], steps.features, 0).reshape(-1, *self.feature_sums.shape)
        episode_steps = jnp.reshape(steps.episode_step, (len(features), -1, 1))
        feature_sums, means = jax.lax.scan(accumulate, jnp.asarray(self.feature_sums), (features, episode_steps))
        return feature_sums, lens.standing.features.standardize(means.reshape(steps.features.shape))


def _normalize_singular_values(matrix: Float[Array, "latent features"]) -> Float[Array, "latent features"]:
    """Scale each singular value to about 1, so that every latent axis is rewarded, not only the dominant one."""
    left, singular_values, right = jnp.linalg.svd(matrix, full_matrices=False)
    normalized = singular_values / (singular_values + _SINGULAR_VALUE_DAMPING * singular_values[0] + EPSILON)
    return left * normalized[None] @ right


def _build_regression_inputs(batch: Transition, lens: Lens) -> Float[Array, "batch inputs"]:
    context = scale_context(batch.context, lens.setup.contexts)
    return jnp.concatenate([batch.latent, context, jnp.ones((len(context), 1))], -1)
