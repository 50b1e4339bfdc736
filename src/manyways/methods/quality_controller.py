"""The quality controller: tells a method how much slack each end of each latent axis has left.

It stays unbiased when one episode's return is noisier than the slack. All latent bins average over the same window
of episodes, so learning progress cancels; the window grows with the noise; the effect of the context is regressed
out; and the error is divided by its own standard error, so weak evidence gives a small step.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from manyways.core.method import Lens, Setup
from manyways.core.transition import Transition
from manyways.methods.episode_regression import EpisodeRegression, build_regression_inputs
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import EPSILON
from manyways.numerics.stored_keys import stored_keys

# Episodes in the window for each latent bin: this factor times (return std / slack)^2, within the bounds.
_WINDOW_FACTOR = 20
_WINDOW_BOUNDS = (20, 150)
# Hundreds of short episodes can end in one rollout, and the policy needs several updates to respond.
_MIN_DECAY = 0.9
# As fractions of the run. An older episode describes another policy, and a policy takes this long to follow a change.
_MAX_WINDOW_PROGRESS = 0.06
_MIN_RESPONSE_PROGRESS = 0.04
# An axis end that has collapsed retreats faster than a good one advances, since it degrades the shared weights.
_ERROR_BOUNDS = (-3, 1)
# Progress, and the gain of a retreat. A difficult style is costly until it is practiced, so early losses count less.
_RETREAT_GAIN_SCHEDULE = ((0.42, 0.7), (0.3, 1.0))


@stored_keys("regression", "return_sums", "episode_counts", "decay", "progress", "step_size")
class QualityController(NamedTuple):
    regression: EpisodeRegression  # of the return
    return_sums: Float[AnyArray, " latent_bins"]  # without the effect of the context; bin 0 is the anchor
    episode_counts: Float[AnyArray, " latent_bins"]
    decay: Float[AnyArray, ""]  # applied to the sums at the last update
    progress: Float[AnyArray, ""]  # at the last update
    step_size: Float[AnyArray, ""]  # the fraction of a window, or of a response time, that the last update covered

    @classmethod
    def initialize(cls, setup: Setup) -> "QualityController":
        zeros = np.zeros(setup.latents.region_count, np.float32)
        decay, progress, step_size = (np.array(value, np.float32) for value in (1, 0, 0))
        return cls(EpisodeRegression.initialize(setup, 1), zeros, zeros.copy(), decay, progress, step_size)

    @property
    def mean_returns(self) -> Float[AnyArray, " latent_bins"]:
        return self.return_sums / (self.episode_counts + EPSILON)

    def update(self, steps: Transition, lens: Lens) -> "QualityController":
        """Add the episodes that ended in `steps`."""
        setup = lens.setup
        slack = (1 - setup.floor) * self.compute_anchor_gain(lens)
        noise_ratio = self.regression.residual_std[0] / jnp.maximum(slack, EPSILON)
        window = setup.latents.region_count * jnp.clip(_WINDOW_FACTOR * noise_ratio**2, *_WINDOW_BOUNDS)
        ended = steps.ended & steps.valid
        progress_step = jnp.maximum(lens.progress - self.progress, 0)
        window_fraction = jnp.maximum(ended.sum() / window, progress_step / _MAX_WINDOW_PROGRESS)
        decay = jnp.maximum(jnp.exp(-window_fraction), _MIN_DECAY)

        inputs = build_regression_inputs(steps.latent, steps.context, setup)
        regression = self.regression.update(inputs, steps.earned[:, None], ended, decay)
        context_effect = regression.predict(inputs - build_regression_inputs(steps.latent, None, setup))[:, 0]
        bin_weights = setup.latents.compute_bin_weights(steps.latent) * ended[:, None]
        return QualityController(
            regression=regression,
            return_sums=decay * self.return_sums + (steps.earned - context_effect) @ bin_weights,
            episode_counts=decay * self.episode_counts + bin_weights.sum(0),
            decay=decay,
            progress=jnp.asarray(lens.progress, np.float32),
            step_size=jnp.minimum(1 - decay, progress_step / _MIN_RESPONSE_PROGRESS),
        )

    def compute_step(self, target_quality: float, lens: Lens) -> Float[Array, " axis_ends"]:
        """Return how far to raise (> 0) or lower (< 0) the diversity pressure at each axis end.

        Upward steps sum to at most 1 over one window of episodes, whatever the rollout size.
        """
        error = self.compute_error(target_quality, lens)
        retreat_gain = jnp.interp(self.progress, *map(jnp.array, _RETREAT_GAIN_SCHEDULE))
        return jnp.where(error < 0, retreat_gain * error, error) * self.step_size

    def compute_error(self, target_quality: float, lens: Lens) -> Float[Array, " axis_ends"]:
        """Return (quality - target) / hypot(1 - target, standard error), or 0 until the anchor beats random play."""
        gain = self.compute_anchor_gain(lens)
        allowed_loss = (1 - target_quality) * gain
        surplus = self.mean_returns[1:] - self.mean_returns[0] + allowed_loss
        inverse_counts = 1 / jnp.maximum(self.episode_counts, 1)
        standard_error = self.regression.residual_std[0] * jnp.sqrt(inverse_counts[1:] + inverse_counts[0])
        error = jnp.clip(surplus / (jnp.hypot(allowed_loss, standard_error) + EPSILON), *_ERROR_BOUNDS)
        is_known = (gain > 0) & (self.episode_counts[0] >= 1) & (self.episode_counts[1:] >= 1)
        return jnp.where(is_known, error, 0)

    def compute_anchor_gain(self, lens: Lens) -> Float[Array, ""]:
        """Return the anchor's return minus the random policy's, or 0 if that is negative."""
        return jnp.maximum(self.mean_returns[0] - lens.standing.random_returns.means.mean(), 0)
