"""A loss that distills the anchor into low-quality latents.

Reducing a latent's diversity weight to 0 does not move it out of a poor local optimum; imitating the anchor does.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from manyways.core.method import Lens
from manyways.core.transition import Transition
from manyways.numerics.arrays import masked_mean
from manyways.policy.distribution import Distribution

_MAX_STATES = 64
_MIN_QUALITY_SCALE = 0.1


def compute_anchor_distillation_loss(weight: float, batch: Transition, lens: Lens) -> Float[Array, ""] | float:
    """Return weight * mean(shortfall * KL(anchor || latent)), at states that the latent visited.

    shortfall = clip((aim - quality) / (1 - floor), 0, 1), which is 0.5 at the quality threshold.
    """
    setup = lens.setup
    statistics = lens.standing
    if not weight or not setup.has_floor or setup.latents.anchor is None:
        return 0.0
    batch_size = len(batch.valid)
    subset = batch.take(np.arange(0, batch_size, math.ceil(batch_size / _MAX_STATES)))
    quality_scale = max(1 - setup.floor, _MIN_QUALITY_SCALE)
    shortfall = jnp.clip((setup.aim - statistics.quality) / quality_scale, 0, 1) * statistics.is_quality_known
    latents = jnp.stack([jnp.broadcast_to(setup.latents.anchor, subset.latent.shape), subset.latent])
    distribution = lens.distribution(jax.tree.map(lambda field: field[None], subset), latents)
    distribution = stop_anchor_gradient(distribution)
    return weight * masked_mean(lens.lookup(shortfall, subset) * distribution.pairwise_kl()[0, 1], subset.valid)


def stop_anchor_gradient(distribution: Distribution) -> Distribution:
    """Stop the gradient at index 0 of the leading axis, so that a pairwise loss does not update the anchor."""
    return jax.tree.map(lambda field: field.at[0].set(jax.lax.stop_gradient(field[0])), distribution)
