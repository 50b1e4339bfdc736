"""DOMiNO (Zahavy et al., ICLR 2023): repulsion between members, traded against return by Lagrange multipliers."""

from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, PRNGKeyArray
from pydantic import Field

from manyways.core.binned_means import Table
from manyways.core.method import Lens, Setup, Stream
from manyways.core.transition import Transition
from manyways.methods.repulsion import (
    RepulsionMethod,
    compute_nearest_neighbor_offset,
    compute_repulsion_reward,
    standardize_table,
)
from manyways.numerics.array_types import AnyArray
from manyways.numerics.optimizers import Adam
from manyways.numerics.stored_keys import stored_keys

_MAX_MULTIPLIER = 3.0


@stored_keys("running", "multipliers", "optimizer_state")
class DominoState(NamedTuple):
    feature_means: Table
    multipliers: Float[AnyArray, "members context_bins"]  # mu
    optimizer_state: optax.OptState


class Domino(RepulsionMethod):
    """The actor maximizes s_i Q_task + (1 - s_i) Q_diversity, with s_i = sigmoid(mu_i) and s_0 = 1.

    r_d = ((1 - w) - w (|D| / l0)^3) (phi - m_i) . D / dim(phi), where D = m_i - m_j.
    """

    attraction: float = Field(0.0, ge=0, lt=1)  # w: 0 only repels, 0.5 is Van der Waals
    distance: float = Field(2.0, gt=0)  # l0, in standard deviations of the features
    multiplier_rate: float = Field(1e-3, gt=0)  # the learning rate of mu
    memory: float = Field(4000, ge=1)  # the number of steps that m covers

    def streams(self, setup: Setup) -> tuple[Stream, ...]:
        return (Stream("diversity"),)

    def init(self, setup: Setup, obs_size: int, rng: np.random.Generator) -> DominoState:
        feature_means = Table.empty(setup.latents.size, len(setup.contexts), setup.features)
        multipliers = np.zeros_like(feature_means.fill_fraction)
        return DominoState(feature_means, multipliers, Adam().init(multipliers))

    def observe(self, state: DominoState, steps: Transition, lens: Lens, key: PRNGKeyArray) -> DominoState:
        return state._replace(feature_means=lens.track(state.feature_means, steps.features, steps, self.memory))

    def fit(self, state: DominoState, batch: Transition, lens: Lens, key: PRNGKeyArray) -> DominoState:
        is_active = lens.standing.is_quality_known & (self.get_warmup_factor(lens) > 0)
        surplus = jnp.where(is_active, lens.standing.quality - lens.setup.aim, 0)
        gradients = jax.grad(lambda multipliers: (jax.nn.sigmoid(multipliers) * surplus).sum())(state.multipliers)
        multipliers, optimizer_state = Adam().step(
            state.multipliers, state.optimizer_state, gradients, self.multiplier_rate
        )
        multipliers = jnp.clip(multipliers, -_MAX_MULTIPLIER, _MAX_MULTIPLIER)
        return DominoState(state.feature_means, multipliers, optimizer_state)

    def rewards(self, state: DominoState, batch: Transition, lens: Lens) -> Mapping[str, AnyArray]:
        context_weights = lens.setup.compute_context_weights(batch.context)
        means = standardize_table(state.feature_means, lens).interpolate(context_weights)
        offset = compute_nearest_neighbor_offset(means, batch.latent)
        relative_distance = jnp.linalg.norm(offset, axis=-1) / self.distance
        force = 1 - self.attraction - self.attraction * relative_distance**3
        return {"diversity": force * compute_repulsion_reward(state.feature_means, offset, batch, lens)}

    def weights(self, state: DominoState, batch: Transition, lens: Lens) -> Mapping[str, Float[AnyArray, " batch"]]:
        task_weights = jax.nn.sigmoid(state.multipliers).at[0].set(1)
        diversity_weight = self.get_warmup_factor(lens) * (1 - lens.lookup(task_weights, batch))
        return {"task": 1 - diversity_weight, "diversity": diversity_weight}

    def metrics(self, state: DominoState, lens: Lens) -> Mapping[str, Float[AnyArray, ""]]:
        return {"task_weight": jax.nn.sigmoid(state.multipliers[1:]).mean()}
