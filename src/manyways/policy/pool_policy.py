"""The behavior policy of self-play with a pool: the learner, and frozen opponents in some environments."""

from dataclasses import dataclass
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from manyways.core.transition import (
    TRAINED_POLICY_INDEX,
    BehaviorPolicy,
    PolicyInputs,
    PolicyState,
    merge_leading_axes,
)
from manyways.numerics.arrays import expand_trailing_dims
from manyways.policy.policy import Policy
from manyways.policy.random_policy import sample_random_action

MIN_GROUPS = 2  # the random policy and one snapshot
_TARGET_GROUPS = 4
_FROZEN_POLICY_INDEX = 1


@dataclass(frozen=True)
class PoolLayout:
    """Which slots frozen opponents control.

    The last environments form `num_groups` equal groups. The opponent of the first group is the random policy, and that
    of each other group is one snapshot. The learner controls one agent in these environments, and all in the others.
    """

    num_envs: int
    num_agents: int
    num_groups: int
    group_size: int  # environments

    @classmethod
    def from_fraction(cls, num_envs: int, num_agents: int, fraction: float) -> Self:
        """Use at most `fraction` of the environments. If they suffice, each group has the learner as every agent."""
        max_pool_envs = int(fraction * num_envs)
        if max_pool_envs < MIN_GROUPS * num_agents:
            group_size = max(max_pool_envs // MIN_GROUPS, 1)
        else:
            group_size = num_agents * max(max_pool_envs // (_TARGET_GROUPS * num_agents), 1)
        return cls(num_envs, num_agents, max_pool_envs // group_size, group_size)

    @property
    def first_pool_env(self) -> int:
        return self.num_envs - self.num_groups * self.group_size

    @property
    def policy_index(self) -> Int[np.ndarray, "envs agents"]:
        env_index = np.arange(self.num_envs)[:, None]
        is_trained = (env_index < self.first_pool_env) | (env_index % self.num_agents == np.arange(self.num_agents))
        return np.where(is_trained, TRAINED_POLICY_INDEX, _FROZEN_POLICY_INDEX).astype(np.int32)

    @property
    def trained_slots(self) -> Int[np.ndarray, " trained_slots"]:
        """Indices into a rollout's slot axis."""
        return np.flatnonzero(self.policy_index == TRAINED_POLICY_INDEX)


class PoolPolicy(eqx.Module):
    """Each snapshot runs only on the rows of its own group, so the cost does not grow with their number."""

    learner: BehaviorPolicy
    snapshots: Policy  # stacked: one for each group after the first
    layout: PoolLayout = eqx.field(static=True)

    @property
    def noise_size(self) -> int:
        return self.learner.noise_size

    def init_state(self, batch_shape: tuple[int, ...]) -> PolicyState:
        return self.learner.init_state(batch_shape)

    def act(
        self, inputs: PolicyInputs, policy_state: PolicyState, noise: Float[Array, "batch noise"]
    ) -> tuple[Float[Array, "batch action"], Float[Array, " batch"], PolicyState]:
        """The batch has the same number of consecutive rows for each environment."""
        layout = self.layout
        rows_per_env = len(noise) // layout.num_envs
        rows_per_group = rows_per_env * layout.group_size
        random_start = rows_per_env * layout.first_pool_env
        snapshot_start = random_start + rows_per_group
        action, log_prob, next_state = self.learner.act(inputs, policy_state, noise)

        random_mask, random_noise = jax.tree.map(lambda field: field[random_start:snapshot_start], (inputs.mask, noise))
        random_action = sample_random_action(self.snapshots.spec.actions, random_mask, random_noise)
        grouped_arguments = jax.tree.map(
            lambda field: field[snapshot_start:].reshape(layout.num_groups - 1, rows_per_group, *field.shape[1:]),
            (inputs, policy_state, noise),
        )
        snapshot_action, _, snapshot_state = merge_leading_axes(
            jax.vmap(Policy.act)(self.snapshots, *grouped_arguments)
        )
        is_frozen = jnp.asarray(inputs.policy_index) != TRAINED_POLICY_INDEX

        def replace_frozen_rows(values: Array, last_rows: Array) -> Array:
            frozen_values = jnp.concatenate([values[: len(values) - len(last_rows)], last_rows])
            return jnp.where(expand_trailing_dims(is_frozen, values), frozen_values, values)

        action = replace_frozen_rows(action, jnp.concatenate([random_action, snapshot_action]))
        return action, log_prob, jax.tree.map(replace_frozen_rows, next_state, snapshot_state)
