"""Behavior policies that take uniformly random actions."""

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from manyways.core.action_layout import ActionLayout
from manyways.core.transition import PolicyInputs, PolicyState
from manyways.numerics.array_types import AnyArray
from manyways.policy.distribution import Distribution, get_noise_size
from manyways.policy.policy import Policy


def sample_random_action(
    actions: ActionLayout, mask: Bool[Array, "*batch options"] | None, noise: Float[Array, "*batch noise"]
) -> Float[Array, "*batch action"]:
    """Sample a raw action uniformly over the legal discrete options and within the continuous bounds."""
    batch_shape = noise.shape[:-1]
    logits = jnp.zeros((*batch_shape, sum(actions.choices)))
    zeros = jnp.zeros((*batch_shape, actions.continuous))
    action, _ = Distribution.build(actions, logits, mask, zeros, zeros, squash=False).sample(noise)
    continuous = 2 * noise[..., noise.shape[-1] - actions.continuous :] - 1
    return jnp.concatenate([action[..., : len(actions.choices)], continuous], -1)


class RandomPolicy(eqx.Module):
    """Takes random actions, and reports log-probabilities of 0."""

    actions: ActionLayout = eqx.field(static=True)

    @property
    def noise_size(self) -> int:
        return get_noise_size(self.actions)

    def init_state(self, batch_shape: tuple[int, ...]) -> PolicyState:
        return None

    def act(
        self, inputs: PolicyInputs, policy_state: PolicyState, noise: Float[Array, "batch noise"]
    ) -> tuple[Float[Array, "batch action"], Float[Array, " batch"], PolicyState]:
        return sample_random_action(self.actions, inputs.mask, noise), jnp.zeros(len(noise)), None


class WarmupPolicy(eqx.Module):
    """Follows `policy`, or takes random actions while `use_random` is set. Switching needs no recompilation."""

    policy: Policy
    use_random: Bool[AnyArray, ""]

    @property
    def noise_size(self) -> int:
        return self.policy.noise_size

    def init_state(self, batch_shape: tuple[int, ...]) -> PolicyState:
        return self.policy.init_state(batch_shape)

    def act(
        self, inputs: PolicyInputs, policy_state: PolicyState, noise: Float[Array, "batch noise"]
    ) -> tuple[Float[Array, "batch action"], Float[Array, " batch"], PolicyState]:
        action, log_prob = self.policy.compute_step_distribution(inputs, policy_state).sample(noise)
        random_action = sample_random_action(self.policy.spec.actions, inputs.mask, noise)
        action = jnp.where(self.use_random, random_action, action)
        return action, log_prob, self.policy.advance_state(inputs.obs, policy_state, action)
