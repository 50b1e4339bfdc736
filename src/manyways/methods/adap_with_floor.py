"""The method `adap`: the paper's penalty, plus three terms that apply when the run has a quality threshold."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from pydantic import Field

from manyways.core.errors import InputError
from manyways.core.latents import Ball, LatentSpace
from manyways.core.method import Lens, Method, RunProperties, Setup, Stream
from manyways.core.transition import Transition
from manyways.methods.adap import Adap
from manyways.methods.adap_with_axes import AdapWithAxes
from manyways.methods.alpha_controller import update_diversity_weights
from manyways.methods.anchor_distillation import compute_anchor_distillation_loss
from manyways.methods.feature_diversity_reward import LatentFeatureRegression
from manyways.numerics.array_types import AnyArray
from manyways.numerics.stored_keys import stored_keys

_FEATURE_STREAM = "spread"
# Per unit of (1 - floor). An unbounded weight stops the anchor from learning, since it shares the network.
_MAX_FEATURE_REWARD_WEIGHT = 5.0
_MIN_ADVANTAGE_STD = 1e-8


@stored_keys("alpha", "anchor_lag", "regression")
class AdapState(NamedTuple):
    alpha: Float[AnyArray, " latent_bins"]
    anchor_lag: Float[AnyArray, ""]  # see `update_diversity_weights`
    regression: LatentFeatureRegression | None  # None if the feature diversity reward is disabled


class AdapWithFloor(Adap):
    """`Adap` with a quality controller, a feature diversity reward and an anchor distillation loss.

    Each latent bin has its own alpha, which rises while the bin's quality exceeds the target and falls otherwise.
    Without a quality threshold all three terms are disabled, and this is the paper's method.
    """

    # Use `AdapWithAxes` instead of these terms. The field's default is for stored configs that lack it.
    axes: bool = False
    steering: float = Field(0.5, ge=0)  # the gain of the quality controller
    rescue: float = Field(0.3, ge=0)  # the weight of the anchor distillation loss
    spread: float = Field(3.0, ge=0)  # the weight of the feature diversity reward, as a multiple of alpha

    def get_default_arguments(self, run: RunProperties) -> dict[str, Any]:
        sets_own_terms = bool(self.model_fields_set & {"steering", "rescue", "spread"})
        arguments: dict[str, Any] = {"axes": run.has_floor and not run.has_member_count and not sets_own_terms}
        # SAC relabels transitions, so its latents already learn from the anchor's.
        return arguments | {"rescue": 0} if run.learner == "sac" else arguments

    def select_implementation(self) -> Method:
        return AdapWithAxes(**self.model_dump(include=set(Adap.model_fields))) if self.axes else self

    def latents(self, members: int, size: int, anchored: bool) -> LatentSpace:
        if not self.axes:
            return super().latents(members, size, anchored)
        if members:
            raise InputError(f"adap.axes=true needs a continuous family; got members={members}.")
        return Ball(size)

    def streams(self, setup: Setup) -> tuple[Stream, ...]:
        return (Stream(_FEATURE_STREAM),) if self.spread and setup.has_floor else ()

    def init(self, setup: Setup, obs_size: int, rng: np.random.Generator) -> AdapState:
        return AdapState(
            alpha=np.full(setup.latents.region_count, self.alpha, np.float32),
            anchor_lag=np.zeros((), np.float32),
            regression=LatentFeatureRegression.initialize(setup) if self.streams(setup) else None,
        )

    def observe(self, state: AdapState, steps: Transition, lens: Lens, key: PRNGKeyArray) -> AdapState:
        if not lens.setup.has_floor or not self.alpha:
            return state
        alpha, anchor_lag = update_diversity_weights(
            state.alpha, state.anchor_lag, steps, lens, gain=self.steering, initial_weight=self.alpha
        )
        regression = None if state.regression is None else state.regression.update(steps, lens)
        return AdapState(alpha, anchor_lag, regression)

    def rewards(self, state: AdapState, batch: Transition, lens: Lens) -> Mapping[str, AnyArray]:
        if state.regression is None:
            return {}
        return {_FEATURE_STREAM: state.regression.compute_reward(batch, lens)}

    def weights(self, state: AdapState, batch: Transition, lens: Lens) -> Mapping[str, Float[AnyArray, " batch"]]:
        if state.regression is None:
            return {}
        # Bin 0 is the anchor, which optimizes only the task reward.
        alpha = lens.setup.latents.compute_bin_weights(batch.latent)[:, 1:] @ state.alpha[1:]
        weight = jnp.minimum(self.spread * alpha, _MAX_FEATURE_REWARD_WEIGHT * (1 - lens.setup.floor))
        feature_std = lens.spreads[_FEATURE_STREAM]
        scale = jnp.where(feature_std > _MIN_ADVANTAGE_STD, lens.spreads["task"] / feature_std, 0)
        return {_FEATURE_STREAM: weight * scale}

    def penalty(self, state: AdapState, batch: Transition, lens: Lens, key: PRNGKeyArray) -> ArrayLike:
        similarity_loss = super().penalty(state, batch, lens, key)
        return similarity_loss + compute_anchor_distillation_loss(self.rescue, batch, lens)

    def get_pair_alphas(
        self, state: AdapState, latents: Float[Array, "latents latent"], space: LatentSpace
    ) -> Float[Array, "latents latents"]:
        alpha = space.compute_bin_weights(latents) @ state.alpha
        return jnp.minimum(alpha[:, None], alpha[None])

    def metrics(self, state: AdapState, lens: Lens) -> Mapping[str, Float[AnyArray, ""]]:
        return {"alpha": state.alpha[1:].mean()}
