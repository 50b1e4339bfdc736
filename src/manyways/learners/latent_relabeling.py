"""Lets PPO train each latent on the steps of the others, as far as their actions agree.

A step has an advantage for every stream, so it also says how another latent should act. Without this, each axis end
learns from only its own share of the episodes. A relabeled step counts with the truncated importance weight
rho = pi(a | s, z') / pi(a | s, z), which vanishes as the two latents grow apart.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from manyways.core.transition import Transition
from manyways.numerics.arrays import masked_mean
from manyways.policy.policy import Policy

_RELABEL_COUNT = 4
_MAX_LOG_IMPORTANCE = 0.7


class RelabeledSteps(NamedTuple):
    """Label 0 is each step's own latent."""

    latents: Float[Array, "batch labels latent"]
    log_probs: Float[Array, "batch labels"]  # under the policy that collected the rollout
    advantages: Float[Array, "batch labels"]
    cumulative_probabilities: Float[Array, "batch labels"]

    @classmethod
    def build(
        cls,
        policy: Policy,
        batch: Transition,
        advantage: Float[Array, " batch"],
        compute_advantage: Callable[[Transition], Float[Array, " batch"]],
        sharing: float,
        key: PRNGKeyArray,
    ) -> "RelabeledSteps":
        """`sharing` is the weight of the relabeled steps where all latents act alike; the own latent has the rest."""

        def relabel(latent: Float[Array, "batch latent"]) -> tuple[Array, Array]:
            log_prob = policy.compute_distribution(batch, latent).log_prob(batch.action)
            return log_prob, compute_advantage(batch._replace(latent=latent))

        latents = policy.spec.latents.sample_for_training(key, (_RELABEL_COUNT, len(advantage)))
        log_probs, advantages = jax.lax.map(relabel, latents)
        importance = jnp.exp(jnp.minimum(log_probs - batch.log_prob[None], _MAX_LOG_IMPORTANCE))
        weights = jnp.concatenate([jnp.full_like(importance[:1], 1 - sharing), sharing / _RELABEL_COUNT * importance])
        # A minibatch samples one label in proportion to its weight, so a step's advantages carry its total weight.
        total_weight = weights.sum(0, keepdims=True)
        scale = total_weight / masked_mean(total_weight[0], batch.valid)
        fields = (
            jnp.concatenate([batch.latent[None], latents]),
            jnp.concatenate([batch.log_prob[None], log_probs]),
            jnp.concatenate([advantage[None], advantages]) * scale,
            jnp.cumsum(weights / total_weight, 0),
        )
        return cls(*(field.swapaxes(0, 1) for field in fields))

    def sample(
        self, batch: Transition, indices: Int[Array, " minibatch"], key: PRNGKeyArray
    ) -> tuple[Transition, Float[Array, " minibatch"]]:
        """Return `batch`, which holds the steps `indices`, with sampled labels, and its advantages."""
        uniform = jax.random.uniform(key, (len(indices), 1))
        rows = indices, (uniform > self.cumulative_probabilities[indices, :-1]).sum(-1)
        return batch._replace(latent=self.latents[rows], log_prob=self.log_probs[rows]), self.advantages[rows]
