"""What training has measured along each latent axis. An axis is a named feature, or a direction among the features."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from manyways.core.method import Lens, Setup
from manyways.methods.axis_discovery import compute_inverse_noise
from manyways.methods.episode_features import EpisodeFeatureModel
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import EPSILON

_MIN_NOISE_PER_STEP_STD = 0.1

AxisValues = Float[Array, "batch axes"]
EndValues = Float[Array, "2 axes"]  # at the positive and at the negative end of each axis


class AxisStatistics(NamedTuple):
    projection: Float[Array, "axes features"] | None  # None if each axis is a named feature
    step_std: Float[Array, " axes"]
    noise: Float[Array, " axes"]  # the standard deviation between episodes of one latent
    offsets: EndValues  # how far each end has moved outward from the anchor

    @classmethod
    def compute(
        cls, features: EpisodeFeatureModel, directions: Float[AnyArray, "axes features"] | None, lens: Lens
    ) -> "AxisStatistics":
        shifts = predict_end_shifts(features, lens.setup)
        stds = jnp.stack([lens.standing.features.std, features.episode_std])
        if directions is None:
            projection = None
            end_shifts = jnp.diagonal(shifts, axis1=1, axis2=2)
        else:
            projection = compute_inverse_noise(features.episode_std, lens.standing.features)[None] * directions
            end_shifts = (shifts * projection[None]).sum(-1)
            stds = jnp.sqrt(stds**2 @ (projection**2).T + EPSILON)  # correlations are ignored
        step_std, episode_std = stds
        noise = jnp.maximum(episode_std, _MIN_NOISE_PER_STEP_STD * step_std)
        return cls(projection, step_std, noise, end_shifts * np.array([[1], [-1]], np.float32))

    def project(self, differences: Float[Array, "batch features"]) -> AxisValues:
        """Convert differences of features to differences along the axes."""
        return differences if self.projection is None else differences @ self.projection.T


def predict_end_shifts(features: EpisodeFeatureModel, setup: Setup) -> Float[Array, "2 axes features"]:
    """Return m(z) - m(0) at the positive and at the negative end of each axis."""
    identity = np.eye(setup.latents.size, dtype=np.float32)
    expected = features.predict(np.concatenate([0 * identity[:1], identity, -identity]), None, setup)
    return (expected[1:] - expected[:1]).reshape(2, len(identity), -1)


def select_ends(values: EndValues, latent: Float[Array, "batch axes"]) -> AxisValues:
    """Return, for each coordinate of `latent`, the value of the end on its side."""
    return jnp.where(latent > 0, values[:1], values[1:])
