"""Bounds the KL divergence of a PPO update. Clipping alone does not, once the policy's std is small."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from manyways.core.transition import Transition
from manyways.numerics.arrays import masked_mean
from manyways.policy.policy import Actor, Policy

_MAX_KL_SAMPLES = 512


def estimate_kl(log_ratio: Float[Array, " batch"], valid: Bool[Array, " batch"]) -> Float[Array, ""]:
    """Return mean(log_ratio^2) / 2, which equals the KL divergence to second order."""
    return masked_mean(log_ratio**2 / 2, valid)


def estimate_rollout_kl(policy: Policy, rollout: Transition) -> Float[Array, ""]:
    """Estimate the divergence of `policy` from the one that collected `rollout`, on a few time steps or slots."""
    stride = math.ceil(rollout.valid.size / _MAX_KL_SAMPLES)
    if policy.spec.network.recurrent:
        sample = jax.tree.map(lambda field: field[:, ::stride], rollout)
    else:
        sample = rollout.take(np.arange(0, len(rollout.valid), stride))
    batch = sample.flatten()
    log_prob = policy.compute_sequence_distribution(sample).log_prob(batch.action)
    return estimate_kl(log_prob - batch.log_prob, batch.valid)


def project_to_trust_region(initial_actor: Actor, actor: Actor, kl: Float[Array, ""], max_kl: float) -> Actor:
    """Shorten the step from `initial_actor` to `actor` if its `kl` exceeds `max_kl`.

    The divergence is quadratic in the step's length, so the factor is sqrt(max_kl / kl).
    """
    return optax.incremental_update(actor, initial_actor, jnp.sqrt(max_kl / jnp.maximum(kl, max_kl)))
