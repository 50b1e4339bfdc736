"""A multiplicative controller that adjusts each latent bin's diversity weight to hold its quality at the target."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from manyways.core.method import Lens
from manyways.core.transition import Transition
from manyways.numerics.array_types import AnyArray

_MIN_WEIGHT = 0.003
_MAX_WEIGHT = 1.0
_EPISODES_FOR_FULL_STEP = 32
_MAX_QUALITY_ERROR = 0.25
_ANCHOR_LAG_RATE = 0.1
_ANCHOR_LAG_GAIN = 4


def update_diversity_weights(
    weights: Float[AnyArray, " latent_bins"],
    anchor_lag: Float[AnyArray, ""],
    steps: Transition,
    lens: Lens,
    *,
    gain: float,
    initial_weight: float,
) -> tuple[Float[Array, " latent_bins"], Float[AnyArray, ""]]:
    """Return `weights` and `anchor_lag` after one step of weight <- weight * exp(gain * (quality - target)).

    Args:
        weights: The diversity weight of each latent bin. A bin's quality is that of its worst context bin.
        anchor_lag: The running mean of the non-anchor bins' quality, minus the anchor's quality of 1.
        steps: The latest rollout. The step size shrinks if few episodes ended in it.
        lens: The hook context.
        gain: The controller's step size.
        initial_weight: The configured weight. The clipping interval is widened to contain it.
    """
    target = lens.setup.aim
    surplus = jnp.where(lens.standing.is_quality_known, lens.standing.quality - target, 0).min(1)
    step_fraction = jnp.minimum(steps.ended.sum() / _EPISODES_FOR_FULL_STEP, 1)
    current_lag = surplus[1:].mean() - (1 - target)
    anchor_lag = anchor_lag + _ANCHOR_LAG_RATE * step_fraction * (current_lag - anchor_lag)
    # If mean quality exceeds 1, the diversity loss is degrading the anchor through the shared weights.
    # Subtract a multiple of `anchor_lag` so that the diversity weights decrease.
    surplus -= _ANCHOR_LAG_GAIN * jnp.maximum(anchor_lag, 0)
    error = jnp.clip(surplus, -_MAX_QUALITY_ERROR, _MAX_QUALITY_ERROR)
    updated = weights * jnp.exp(gain * step_fraction * error)
    return jnp.clip(updated, min(_MIN_WEIGHT, initial_weight), max(_MAX_WEIGHT, initial_weight)), anchor_lag
