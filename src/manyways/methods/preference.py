"""The method `preference`: each latent axis trades the return that the floor allows for a change of one feature.

    stream    phi_i - m_i(z), one critic column for each axis
    price     p = strength * multiplier * slack / offset, for each end of each axis
    weight    w_i = z_i * p * exp(-(this episode's predicted offset - |z_i| * offset) / bandwidth)
    objective A_task + sum_i w_i A_i

m(z) is the expected episode feature, the offset is |m_i(end) - m_i(0)|, and the slack is the return between the floor
and the anchor. The price is the derivative of strength * slack * log(offset). If a style's cost grows as offset^k,
that utility is highest where the cost is strength / k slacks, whatever the units, and on diagonals too. So the slack
is spent without a measurement of quality. The quality controller's multiplier corrects for k and for the discount.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray
from pydantic import Field

from manyways.core.episode_log import EpisodeLog
from manyways.core.errors import InputError
from manyways.core.latents import Ball, LatentSpace
from manyways.core.method import Lens, Method, RunProperties, Setup, Stream
from manyways.core.transition import Transition
from manyways.methods.axis_discovery import compute_inverse_noise, initialize_directions, update_directions
from manyways.methods.axis_statistics import AxisStatistics, AxisValues, predict_end_shifts, select_ends
from manyways.methods.episode_features import EpisodeFeatureModel
from manyways.methods.quality_controller import QualityController
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import EPSILON
from manyways.numerics.stored_keys import stored_keys

MAX_NAMED_AXES = 64

_AXES_STREAM = "axes"
_HORIZON_STREAM = "horizon"
# In standard deviations of a step's feature. The advantages of a feature that cannot move are only the critic's
# error, which must not be scaled up to the size of the task's.
_MIN_ADVANTAGE_STD = 0.5
_MIN_REPLAY_ADVANTAGE_STD = 0.02  # a difference of Q values has no sampling noise, so it is far smaller
# Limits on the standard deviation of an axis's weighted advantages, relative to the task's. Between the axes the limit
# is lower, or the noise of a feature that cannot move would drown the others.
_MAX_ON_AXIS_WEIGHT = 4.0
_MAX_OFF_AXIS_WEIGHT = 1.5
# The quality of the axis ends, in slacks above the floor. A named axis must cross the floor, where its range ends.
# Found axes give only members, whose quality must be provably above it.
_NAMED_END_MARGIN = -0.35
_FOUND_END_MARGIN = 0.1
_MIN_SLACK_FRACTION = 0.01  # of the anchor's gain; at quality=1, features that cost nothing still move
_LOG_MULTIPLIER_BOUNDS = np.log([1 / 8, 4]).tolist()
# An end that cannot move must not get an ever higher price, so an offset counts as at least this much of its axis.
_MIN_OFFSET_PER_WIDTH = 0.3
_BANDWIDTH_PER_OFFSET = 0.5
_EXCESS_BOUNDS = (-1, 3)  # in bandwidths
_MIN_SHARE = 0.2  # of an axis's episodes, for each of its halves
_SHARE_PRIOR_PER_NOISE = 0.5


@stored_keys("controller", "features", "log_multipliers", "positive_shares", "directions")
class PreferenceState(NamedTuple):
    controller: QualityController
    features: EpisodeFeatureModel
    log_multipliers: Float[AnyArray, "2 axes"]  # of the price at each positive, then each negative end
    positive_shares: Float[AnyArray, " axes"]  # see `PositiveShares`
    directions: Float[AnyArray, "axes features"] | None  # None if each axis is a named feature


class Preference(Method):
    """A ball of latents with one axis for each named feature. Without named features, it finds axes itself."""

    strength: float = Field(2.0, ge=0)  # the slacks that an axis end would pay for e times its offset
    steering: float = Field(0.4, ge=0)  # the gain of the quality controller
    named_axes: int = Field(0, ge=0)  # the number of features, or 0 to find `network.latent_size` axes

    def get_default_learner(self, run: RunProperties) -> str:
        return "sac" if run.has_bounded_continuous_actions and not run.is_jittable else "ppo"

    def get_default_arguments(self, run: RunProperties) -> dict[str, Any]:
        has_named_axes = run.has_selected_features and run.feature_count <= MAX_NAMED_AXES
        return {"named_axes": run.feature_count if has_named_axes else 0}

    def validate_run(self, run: RunProperties) -> None:
        if self.named_axes not in (0, run.feature_count) or self.named_axes > MAX_NAMED_AXES:
            raise InputError(
                f"preference.named_axes must be 0 or the number of features, at most {MAX_NAMED_AXES}; got "
                f"{self.named_axes} for {run.feature_count} features."
            )

    def latents(self, members: int, size: int, anchored: bool) -> LatentSpace:
        if members:
            raise InputError(
                f"method=preference trains a continuous family, so members={members} is unsupported. Set `offer` to "
                "the number of members to select, or use method=duplex."
            )
        return Ball(self.named_axes or size)

    def streams(self, setup: Setup) -> tuple[Stream, ...]:
        axes = Stream(_AXES_STREAM, setup.latents.size)
        return (axes, Stream(_HORIZON_STREAM)) if setup.is_off_policy else (axes,)

    def init(self, setup: Setup, obs_size: int, rng: np.random.Generator) -> PreferenceState:
        axis_count = setup.latents.size
        return PreferenceState(
            controller=QualityController.initialize(setup),
            features=EpisodeFeatureModel.initialize(setup),
            log_multipliers=np.zeros((2, axis_count), np.float32),
            positive_shares=np.full(axis_count, 0.5, np.float32),
            directions=None if self.named_axes else initialize_directions(axis_count, setup.features, rng),
        )

    def observe(self, state: PreferenceState, steps: Transition, lens: Lens, key: PRNGKeyArray) -> PreferenceState:
        setup = lens.setup
        controller = state.controller.update(steps, lens)
        features = state.features.update(steps, setup, controller.decay, lens.progress)
        directions = state.directions
        if directions is not None:
            positive_ends, negative_ends = predict_end_shifts(features, setup)
            inverse_noise = compute_inverse_noise(features.episode_std, lens.standing.features)
            response = (positive_ends - negative_ends) * inverse_noise[None]
            directions = update_directions(directions, response, 1 - controller.decay)

        margin = _NAMED_END_MARGIN if self.named_axes else _FOUND_END_MARGIN
        step = self.steering * controller.compute_step(max(setup.floor + margin * (1 - setup.floor), 0), lens)
        log_multipliers = jnp.clip(state.log_multipliers + step.reshape(2, -1), *_LOG_MULTIPLIER_BOUNDS)
        target_shares = compute_positive_shares(AxisStatistics.compute(features, directions, lens))
        shares = state.positive_shares + controller.step_size * (target_shares - state.positive_shares)
        return PreferenceState(controller, features, log_multipliers, shares, directions)

    def rewards(self, state: PreferenceState, batch: Transition, lens: Lens) -> Mapping[str, AnyArray]:
        axes = AxisStatistics.compute(state.features, state.directions, lens)
        centered = axes.project(state.features.compute_centered_features(batch, lens.setup))
        rewards = {_AXES_STREAM: centered / axes.step_std[None]}
        if lens.setup.is_off_policy:
            rewards[_HORIZON_STREAM] = jnp.ones_like(batch.reward)
        return rewards

    def weights(self, state: PreferenceState, batch: Transition, lens: Lens) -> Mapping[str, AnyArray]:
        axes = AxisStatistics.compute(state.features, state.directions, lens)
        prices = self._compute_step_prices(state, axes, batch, lens)
        prices *= jnp.exp(-_compute_relative_excess(state, axes, batch, lens))

        min_std = _MIN_REPLAY_ADVANTAGE_STD if lens.setup.is_off_policy else _MIN_ADVANTAGE_STD
        # A weight of `unit` gives an axis's advantages the standard deviation of the task's.
        unit = (lens.spreads["task"] / jnp.maximum(lens.column_stds[_AXES_STREAM], min_std))[None]
        is_on_axis = (batch.latent != 0).sum(-1, keepdims=True) == 1
        max_weight = jnp.where(is_on_axis, _MAX_ON_AXIS_WEIGHT, _MAX_OFF_AXIS_WEIGHT)
        relative_weights = batch.latent * jnp.minimum(prices / (unit + EPSILON), max_weight)
        # The stronger a preference, the smaller its steps' advantages in total, or it would degrade the weights that
        # it shares with the anchor. Adam scales the gradient of an end's own parameters back up.
        task_weight = 1 / (1 + (relative_weights**2).sum(-1))
        return {"task": task_weight, _AXES_STREAM: task_weight[:, None] * relative_weights * unit}

    def metrics(self, state: PreferenceState, lens: Lens) -> Mapping[str, Float[AnyArray, ""]]:
        axes = AxisStatistics.compute(state.features, state.directions, lens)
        return {"axis_width": (axes.offsets.sum(0) / axes.step_std).mean()}

    def get_positive_shares(self, state: PreferenceState) -> Float[AnyArray, " axes"]:
        return state.positive_shares

    def get_episode_log(self, state: PreferenceState) -> EpisodeLog:
        return state.features.log

    def _compute_step_prices(
        self, state: PreferenceState, axes: AxisStatistics, batch: Transition, lens: Lens
    ) -> AxisValues:
        """Return the reward that one unit of each axis's stream is worth, at the axis end on each latent's side."""
        slack = max(1 - lens.setup.floor, _MIN_SLACK_FRACTION) * state.controller.compute_anchor_gain(lens)
        min_offsets = jnp.maximum(axes.noise, _MIN_OFFSET_PER_WIDTH * axes.offsets.sum(0))
        prices = self.strength * jnp.exp(state.log_multipliers) * slack / jnp.maximum(axes.offsets, min_offsets[None])
        denominators = state.features.predict_denominators(batch.latent, batch.context, lens.setup)
        if state.directions is not None:
            denominators = denominators @ (state.directions**2).T
        return select_ends(prices, batch.latent) * axes.step_std[None] / (denominators + EPSILON)


def compute_positive_shares(axes: AxisStatistics) -> Float[Array, " axes"]:
    """Divide each axis's episodes between its halves in proportion to their offsets: a far style needs practice."""
    offsets = jnp.maximum(axes.offsets, 0) + _SHARE_PRIOR_PER_NOISE * axes.noise[None] + EPSILON
    return jnp.clip(offsets[0] / offsets.sum(0), _MIN_SHARE, 1 - _MIN_SHARE)


def _compute_relative_excess(state: PreferenceState, axes: AxisStatistics, batch: Transition, lens: Lens) -> AxisValues:
    """Return how far each episode is expected to end beyond |z_i| times its end's offset, in bandwidths.

    Feedback on it makes the features linear in the latent, and the episodes of one latent alike.
    """
    latent = batch.latent
    expected = state.features.predict(latent, batch.context, lens.setup)
    anchor_expected = state.features.predict(jnp.zeros_like(latent), batch.context, lens.setup)
    predicted = axes.project(expected - anchor_expected) + _predict_excess(state, axes, batch, lens)
    end_offsets = select_ends(jnp.maximum(axes.offsets, 0), latent)
    bandwidths = jnp.maximum(axes.noise[None], _BANDWIDTH_PER_OFFSET * end_offsets)
    return jnp.clip(jnp.sign(latent) * (predicted - latent * end_offsets) / bandwidths, *_EXCESS_BOUNDS)


def _predict_excess(state: PreferenceState, axes: AxisStatistics, batch: Transition, lens: Lens) -> AxisValues:
    """Return by how much each transition's episode will exceed m(z).

    m(z) lags the policy by a window of episodes, and feedback on it alone oscillates. This term has no lag.
    """
    if not lens.setup.is_off_policy:
        return axes.project(state.features.compute_episode_excess(batch, lens.setup))
    # A replayed transition has no episode of the current policy, so the critic predicts the excess instead.
    values = lens.values(batch, batch.latent)
    excess = values[_AXES_STREAM] * axes.step_std[None] / jnp.maximum(values[_HORIZON_STREAM], 1)
    # The critic's discounted mean estimates only features that are means over steps.
    return excess if state.directions is not None else excess * lens.setup.has_aggregation("mean")
