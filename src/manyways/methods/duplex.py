"""DUPLEX (León et al., NeurIPS 2024): members that differ in their features, within a bound on return."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from pydantic import Field

from manyways.core.binned_means import Table
from manyways.core.method import Lens, RunProperties, Setup, Stream
from manyways.core.transition import Transition
from manyways.methods.anchor_distillation import compute_anchor_distillation_loss
from manyways.methods.repulsion import (
    RepulsionMethod,
    compute_nearest_neighbor_offset,
    compute_repulsion_reward,
    standardize_table,
)
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import EPSILON
from manyways.numerics.running_stats import RunningMeanStd
from manyways.numerics.stored_keys import stored_keys

_REFERENCE_STATES = 32  # sampled from each rollout to evaluate successor features
_REFERENCE_MEMORY = 256
_REWARD_MEMORY_MULTIPLE = 4  # of `memory`
_MIN_DIVERSITY_REWARD = 1e-6
_MIN_DIVERSITY_SCALE = 1e-8
_MAX_CHI_OVER_TARGET = 2
_OFFSET_NORM_EPSILON = 1e-3
_MIN_QUALITY_SCALE = 0.01


@stored_keys("running", "successor", "sizes", "chi")
class DuplexState(NamedTuple):
    feature_means: Table
    successor_means: Table  # each member's successor features, followed by its discounted horizon
    reward_statistics: RunningMeanStd  # of [task reward, |r_d|]
    chi: Float[AnyArray, ""]


class Duplex(RepulsionMethod):
    """The actor maximizes Q_task + lambda_i chi Q_diversity, with r_d = (phi - m_i) . (m_i - m_j) / dim(phi)."""

    # The estimator of the mean features m. "auto" is "successor" with contexts and "running" without.
    means: Literal["auto", "running", "successor", "per-state"] = "auto"
    # The target of chi is `strength` times: "reward", |mean task reward| / mean |r_d|; "spread", the ratio of the
    # standard deviations of the two streams' advantages; "fixed", 1.
    factor: Literal["spread", "reward", "fixed"] = "spread"
    strength: float = Field(1.0, ge=0)
    factor_rate: float = Field(0.05, gt=0, le=1)
    # Divide r_d by |m_i - m_j|. Otherwise one distant member determines chi, and close members are barely repelled.
    equal_push: bool = False
    gate: bool = True
    gate_sharpness: float = Field(4.0, gt=0)
    rescue: float = Field(0.3, ge=0)  # the weight of the anchor distillation loss
    successor_entropy: bool = True
    average_twins: bool = True
    memory: float = Field(4000, ge=1)  # the number of steps that the running means cover

    def get_default_arguments(self, run: RunProperties) -> dict[str, Any]:
        arguments: dict[str, Any] = {"gate": run.has_floor}
        # SAC relabels transitions, so its members already learn from the anchor's.
        return arguments | {"rescue": 0, "equal_push": True} if run.learner == "sac" else arguments

    def uses_successor_features(self, setup: Setup) -> bool:
        return bool(setup.contexts) if self.means == "auto" else self.means != "running"

    def streams(self, setup: Setup) -> tuple[Stream, ...]:
        twins: Literal["mean", "min"] = "mean" if self.average_twins else "min"
        diversity = Stream("diversity", twins=twins)
        if not self.uses_successor_features(setup):
            return (diversity,)
        successor = Stream("successor", setup.features, twins, self.successor_entropy)
        # Dividing by the horizon rather than 1 / (1 - gamma) keeps early termination from counting as diversity.
        return (diversity, successor, Stream("horizon", twins=twins))

    def init(self, setup: Setup, obs_size: int, rng: np.random.Generator) -> DuplexState:
        return DuplexState(
            feature_means=Table.empty(setup.latents.size, len(setup.contexts), setup.features),
            successor_means=Table.empty(setup.latents.size, len(setup.contexts), setup.features + 1),
            reward_statistics=RunningMeanStd.initialize(2),
            chi=np.zeros((), np.float32),
        )

    def observe(self, state: DuplexState, steps: Transition, lens: Lens, key: PRNGKeyArray) -> DuplexState:
        state = state._replace(feature_means=lens.track(state.feature_means, steps.features, steps, self.memory))
        if self.uses_successor_features(lens.setup):
            reference_steps = steps.take(jax.random.randint(key, (_REFERENCE_STATES,), 0, len(steps.valid)))
            repeated_steps, successor_values = _compute_successor_values(reference_steps, lens)
            successor_means = lens.track(state.successor_means, successor_values, repeated_steps, _REFERENCE_MEMORY)
            state = state._replace(successor_means=successor_means)
        rewards = jnp.stack([steps.reward, jnp.abs(self.compute_diversity_reward(state, steps, lens))], -1)
        decay = np.exp(-len(rewards) / (_REWARD_MEMORY_MULTIPLE * self.memory))
        reward_statistics = state.reward_statistics.update(rewards, steps.valid, decay)
        target_chi = self._compute_target_chi(reward_statistics, lens)
        # The diversity reward starts near 0 and grows fast, so a lagging average of chi would swamp the task reward.
        chi = jnp.minimum(state.chi + self.factor_rate * (target_chi - state.chi), _MAX_CHI_OVER_TARGET * target_chi)
        return state._replace(reward_statistics=reward_statistics, chi=chi)

    def _compute_target_chi(self, reward_statistics: RunningMeanStd, lens: Lens) -> Float[Array, ""]:
        mean_diversity_reward = reward_statistics.mean[1]
        task_scale: AnyArray | float = 1.0
        diversity_scale: AnyArray | float = 1.0
        if self.factor == "reward":
            task_scale = jnp.abs(reward_statistics.mean[0])
            diversity_scale = mean_diversity_reward
        elif self.factor == "spread":
            task_scale = lens.spreads["task"]
            diversity_scale = lens.spreads["diversity"]
        # Until the members differ, there is no diversity reward to scale.
        members_differ = (mean_diversity_reward > _MIN_DIVERSITY_REWARD) & (diversity_scale > _MIN_DIVERSITY_SCALE)
        return jnp.where(members_differ, self.strength * task_scale / (diversity_scale + EPSILON), 0)

    def compute_diversity_reward(self, state: DuplexState, batch: Transition, lens: Lens) -> Float[Array, " batch"]:
        offset = compute_nearest_neighbor_offset(self._estimate_member_means(state, batch, lens), batch.latent)
        if self.equal_push:
            offset /= jnp.linalg.norm(offset, axis=-1, keepdims=True) + _OFFSET_NORM_EPSILON
        return compute_repulsion_reward(state.feature_means, offset, batch, lens)

    def _estimate_member_means(
        self, state: DuplexState, batch: Transition, lens: Lens
    ) -> Float[Array, "batch members features"]:
        context_weights = lens.setup.compute_context_weights(batch.context)
        if not self.uses_successor_features(lens.setup):
            return standardize_table(state.feature_means, lens).interpolate(context_weights)
        successor_values = state.successor_means.interpolate(context_weights)
        if self.means == "per-state":
            _, per_state_values = _compute_successor_values(batch, lens)
            successor_values = per_state_values.reshape(successor_values.shape)
        horizon = successor_values[..., -1:]
        return successor_values[..., :-1] / jnp.maximum(horizon, 1)

    def rewards(self, state: DuplexState, batch: Transition, lens: Lens) -> Mapping[str, AnyArray]:
        rewards = {"diversity": self.compute_diversity_reward(state, batch, lens)}
        if self.uses_successor_features(lens.setup):
            rewards |= {"successor": lens.features(batch), "horizon": jnp.ones_like(batch.reward)}
        return rewards

    def compute_gates(self, lens: Lens) -> Float[Array, "members context_bins"]:
        """Return lambda = sigmoid(gate_sharpness * (quality - aim) / (1 - floor)), and 0 for the anchor."""
        surplus = (lens.standing.quality - lens.setup.aim) / max(1 - lens.setup.floor, _MIN_QUALITY_SCALE)
        gates = jax.nn.sigmoid(self.gate_sharpness * surplus) if self.gate else jnp.ones_like(surplus)
        return gates.at[0].set(0)

    def weights(self, state: DuplexState, batch: Transition, lens: Lens) -> Mapping[str, Float[AnyArray, " batch"]]:
        return {"diversity": self.get_warmup_factor(lens) * state.chi * lens.lookup(self.compute_gates(lens), batch)}

    def penalty(self, state: DuplexState, batch: Transition, lens: Lens, key: PRNGKeyArray) -> ArrayLike:
        return compute_anchor_distillation_loss(self.rescue if self.gate else 0.0, batch, lens)

    def metrics(self, state: DuplexState, lens: Lens) -> Mapping[str, Float[AnyArray, ""]]:
        return {
            "chi": state.chi,
            "gate": self.compute_gates(lens)[1:].mean(),
            "diversity_reward": state.reward_statistics.mean[1],
        }


def _compute_successor_values(
    batch: Transition, lens: Lens
) -> tuple[Transition, Float[Array, "batch*members features+1"]]:
    """Repeat each transition once for each member. Return the result, and its successor features and horizons."""
    member_count = lens.setup.latents.size
    batch_size = len(batch.valid)
    repeated = batch.take(jnp.repeat(jnp.arange(batch_size), member_count))
    repeated = repeated._replace(latent=jnp.tile(jnp.eye(member_count), (batch_size, 1)))
    values = lens.values(repeated, repeated.latent)
    return repeated, jnp.concatenate([values["successor"], values["horizon"]], -1)
