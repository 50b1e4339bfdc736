"""Finds latent axes when no features are named: the directions in feature space that the policy can move farthest.

This is subspace iteration. The axes set targets, the regression measures how the features responded, and the axes
turn toward the orthonormalized response. Distances are in standard deviations between episodes, so a direction
counts by how well one episode shows it.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from manyways.numerics.array_types import AnyArray
from manyways.numerics.running_stats import RunningMeanStd

# In standard deviations of a per-step feature. It keeps small but repeatable differences from being preferred.
_MIN_EPISODE_STD = 0.15
_CONSTANT_FEATURE_TOLERANCE = 1e-4  # relative to the feature's mean
_RESPONSE_NOISE = 0.6
_MIN_RESPONSE = 2.0  # a smaller response is mostly noise, so it turns its axis more slowly

Directions = Float[Array, "axes features"]


def initialize_directions(
    axis_count: int, feature_count: int, rng: np.random.Generator
) -> Float[np.ndarray, "axes features"]:
    directions = rng.normal(size=(axis_count, feature_count))
    return (directions / np.linalg.norm(directions, axis=-1, keepdims=True)).astype(np.float32)


def compute_inverse_noise(
    episode_std: Float[Array, " features"], step_statistics: RunningMeanStd
) -> Float[Array, " features"]:
    """Return 1 / (each feature's standard deviation between episodes), or 0 for a constant feature."""
    is_constant = step_statistics.variance <= (_CONSTANT_FEATURE_TOLERANCE * step_statistics.mean) ** 2
    return jnp.where(is_constant, 0, 1 / jnp.hypot(episode_std, _MIN_EPISODE_STD * step_statistics.std))


def update_directions(
    directions: Float[AnyArray, "axes features"], response: Directions, step_size: Float[AnyArray, ""]
) -> Directions:
    """Turn `directions` toward `response`, the change of the noise-scaled features along each latent axis."""
    # Shrinking small entries keeps an axis on few features, which makes its advantages less noisy.
    response = response**3 / (response**2 + _RESPONSE_NOISE**2)
    lengths = jnp.linalg.norm(response, axis=-1, keepdims=True)
    return _orthonormalize(jnp.asarray(directions) + step_size * response / jnp.maximum(lengths, _MIN_RESPONSE))


def _orthonormalize(matrix: Directions) -> Directions:
    """Apply Gram-Schmidt to the rows, in blocks of as many as there are features.

    A symmetric orthonormalization would let every axis keep a share of the dominant direction, and all axes would
    then learn the same style.
    """
    feature_count = matrix.shape[1]
    blocks = []
    for start in range(0, len(matrix), feature_count):
        orthonormal, triangular = jnp.linalg.qr(matrix[start : start + feature_count].T)
        blocks.append(orthonormal.T * jnp.where(jnp.diag(triangular) < 0, -1, 1)[:, None])
    return jnp.concatenate(blocks)
