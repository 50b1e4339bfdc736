"""A behavior policy that dispatches each agent slot to one of several policies."""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from manyways.core.transition import PolicyAssignment, PolicyInputs, PolicyState
from manyways.numerics.array_types import AnyArray
from manyways.policy.policy import Policy
from manyways.policy.random_policy import sample_random_action

RANDOM_POLICY_INDEX = -1


class MultiPolicy(eqx.Module):
    """Each slot follows `policies[policy_index]`, or takes random actions if its index is RANDOM_POLICY_INDEX.

    The policies share their observation and action layouts, and may differ in latent size and history. The state
    is a tuple with one entry for each policy. Log-probabilities are reported as 0.
    """

    policies: tuple[Policy, ...]
    deterministic: Bool[AnyArray, ""] | np.bool_  # take the mode of each distribution
    has_handicaps: bool = eqx.field(static=True, default=False)  # the last column of each latent is a handicap
    # The names of the columns of `inputs.context`, if the policies observe different contexts. Each takes its own.
    context_names: tuple[str, ...] | None = eqx.field(static=True, default=None)

    @property
    def noise_size(self) -> int:
        return self.policies[0].noise_size

    def assign_policy(self, policy_index: int, latents: Float[np.ndarray, "*slots latent"]) -> PolicyAssignment:
        """Assign slots to one policy, with `latents` zero-padded to the largest latent size."""
        max_latent_size = max(policy.spec.latents.size for policy in self.policies)
        padded = np.zeros((*latents.shape[:-1], max_latent_size + self.has_handicaps), np.float32)
        padded[..., : latents.shape[-1]] = latents
        return PolicyAssignment.from_latents(padded, policy_index)

    def init_state(self, batch_shape: tuple[int, ...]) -> PolicyState:
        return tuple(policy.init_state(batch_shape) for policy in self.policies)

    def act(
        self, inputs: PolicyInputs, policy_state: PolicyState, noise: Float[Array, "batch noise"]
    ) -> tuple[Float[Array, "batch action"], Float[Array, " batch"], PolicyState]:
        if inputs.policy_index is None:
            raise ValueError("MultiPolicy requires inputs.policy_index, got None.")
        policies_and_states = list(zip(self.policies, policy_state, strict=True))
        action = sample_random_action(self.policies[0].spec.actions, inputs.mask, noise)
        for policy_index, (policy, state) in enumerate(policies_and_states):
            latent = inputs.latent[..., : policy.spec.latents.size]
            context = inputs.context
            if self.context_names is not None:
                columns = [self.context_names.index(name) for name in policy.spec.context_names]
                context = context[..., np.array(columns, np.int32)]
            distribution = policy.compute_step_distribution(inputs._replace(latent=latent, context=context), state)
            if self.has_handicaps:
                distribution = distribution.with_handicap(inputs.latent[..., -1])
            policy_action = jnp.where(self.deterministic, distribution.mode(), distribution.sample(noise)[0])
            action = jnp.where(inputs.policy_index[..., None] == policy_index, policy_action, action)
        next_state = tuple(policy.advance_state(inputs.obs, state, action) for policy, state in policies_and_states)
        return action, jnp.zeros(action.shape[:-1]), next_state
