"""Tracks the features of episodes: those in progress, and the expected ones for each latent and context.

An episode's feature is sum(feature) / sum(weight) over its steps; see `Transition.feature_weights`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from manyways.core.episode_log import EpisodeLog
from manyways.core.method import Setup
from manyways.core.transition import Transition
from manyways.methods.episode_regression import EpisodeRegression, build_regression_inputs
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import EPSILON
from manyways.numerics.stored_keys import stored_keys

_MIN_DENOMINATOR_FRACTION = 0.5  # of the mean over all latents; a regression on few episodes can predict 0

Features = Float[Array, "batch features"]


@stored_keys("regression", "log", "sums_before_rollout", "sums")
class EpisodeFeatureModel(NamedTuple):
    regression: EpisodeRegression  # the outputs are each feature, then each feature's total weight
    log: EpisodeLog
    # Each slot's sums of [feature, weight] over its unfinished episode, before and after the latest rollout.
    sums_before_rollout: Float[AnyArray, "agent_slots 2*features"]
    sums: Float[AnyArray, "agent_slots 2*features"]

    @classmethod
    def initialize(cls, setup: Setup) -> "EpisodeFeatureModel":
        sums = np.zeros((setup.num_agent_slots, 2 * setup.features), np.float32)
        log = EpisodeLog.initialize(setup.latents.size, setup.features)
        return cls(EpisodeRegression.initialize(setup, 2 * setup.features), log, sums, sums.copy())

    @property
    def episode_std(self) -> Float[Array, " features"]:
        """The standard deviation between episodes with the same latent and context."""
        return jnp.split(self.regression.residual_std, 2)[0]

    def update(
        self, steps: Transition, setup: Setup, decay: Float[AnyArray, ""], progress: Float[AnyArray, ""] | float = 0.0
    ) -> "EpisodeFeatureModel":
        """Add the rollout `steps`. Earlier episodes count `decay` times as much as before."""
        running_sums = _accumulate_over_episodes(self.sums, steps)
        feature_sums, weight_sums = jnp.split(running_sums, 2, -1)
        # A ratio is undefined in an episode where its denominator is 0, which then leaves the prediction unchanged.
        features = jnp.where(
            weight_sums > 0, feature_sums / (weight_sums + EPSILON), self.predict(steps.latent, steps.context, setup)
        )
        regression = self.regression.update(
            build_regression_inputs(steps.latent, steps.context, setup),
            jnp.concatenate([features, weight_sums], -1),
            steps.ended & steps.valid,
            jnp.asarray(decay),
        )
        log = self.log.add(steps, features, progress)
        return EpisodeFeatureModel(regression, log, self.sums, running_sums[-len(self.sums) :])

    def predict(
        self, latent: Float[AnyArray, "batch latent"], context: Float[AnyArray, "batch contexts"] | None, setup: Setup
    ) -> Features:
        """Return m(z), the expected features of an episode."""
        return self.regression.predict(build_regression_inputs(latent, context, setup))[:, : setup.features]

    def predict_denominators(
        self, latent: Float[AnyArray, "batch latent"], context: Float[AnyArray, "batch contexts"] | None, setup: Setup
    ) -> Features:
        """Return an episode's expected sum of weights: its length for a mean, and 1 for a total.

        It is at least the anchor's, or a latent whose episodes end early would value each step's feature more.
        """
        own, anchor = (
            self.regression.predict(build_regression_inputs(value, context, setup)) for value in (latent, 0 * latent)
        )
        min_denominators = _MIN_DENOMINATOR_FRACTION * self.regression.output_means[None]
        return jnp.maximum(jnp.maximum(own, anchor), min_denominators)[:, setup.features :]

    def compute_centered_features(self, batch: Transition, setup: Setup) -> Features:
        """Return feature - m(z) * weight: each step's contribution to the gradient of the episode's feature.

        Without the second term, a mean could be raised by a longer or shorter episode alone. A total has no
        denominator, so it is not centered.
        """
        expected = self.predict(batch.latent, batch.context, setup)
        return batch.features - jnp.where(setup.has_aggregation("total"), 0, expected * batch.get_feature_weights())

    def compute_episode_excess(self, steps: Transition, setup: Setup) -> Features:
        """Return by how much each episode will exceed m(z), if its remaining steps are typical.

        `steps` must be the rollout that `update` received last.
        """
        # Only earlier steps count. A weight that depended on the step's own features would be correlated with its
        # advantage, and would penalize every rare event, such as a meal.
        earlier_sums = _accumulate_over_episodes(self.sums_before_rollout, steps) - _get_step_terms(steps)
        feature_sums, weight_sums = jnp.split(earlier_sums, 2, -1)
        inputs = build_regression_inputs(steps.latent, steps.context, setup)
        expected, expected_weight = jnp.split(self.regression.predict(inputs), 2, -1)
        final_weight = jnp.maximum(expected_weight, weight_sums)
        ratio_excess = jnp.where(final_weight > 0, (feature_sums - expected * weight_sums) / final_weight, 0)
        # A total is known to be unusual only once it has left the interval from 0 to its expected value.
        total_excess = feature_sums - jnp.clip(feature_sums, jnp.minimum(expected, 0), jnp.maximum(expected, 0))
        return jnp.where(setup.has_aggregation("total"), total_excess, ratio_excess)


def _get_step_terms(steps: Transition) -> Float[Array, "batch 2*features"]:
    return jnp.where(steps.valid[:, None], jnp.concatenate([steps.features, steps.get_feature_weights()], -1), 0)


def _accumulate_over_episodes(
    initial_sums: Float[AnyArray, "agent_slots 2*features"], steps: Transition
) -> Float[Array, "batch 2*features"]:
    """Return, at each step of a flattened rollout, the sums of [feature, weight] over its episode so far."""

    def add_step(sums: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        values, is_first_step = step
        sums = jnp.where(is_first_step, 0, sums) + values
        return sums, sums

    values = _get_step_terms(steps).reshape(-1, *initial_sums.shape)
    is_first_step = jnp.reshape(steps.episode_step == 0, (len(values), -1, 1))
    _, sums = jax.lax.scan(add_step, jnp.asarray(initial_sums), (values, is_first_step))
    return sums.reshape(len(steps.valid), -1)
