"""Running means for each latent bin and context bin."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from manyways.core.env import Range
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import EPSILON, expand_leading_dims
from manyways.numerics.stored_keys import stored_keys

_MAX_CONTEXT_BINS = 16
_BIN_SHARPNESS = 3  # the inverse temperature of the softmax over context bins


def scale_context(
    context: Float[AnyArray, "*batch contexts"], ranges: tuple[Range, ...]
) -> Float[AnyArray, "*batch contexts"]:
    """Map each context's training range to [-1, 1]. Values outside the range are not clipped."""
    low, high = np.array([(bounds.low, bounds.high) for bounds in ranges], np.float32).reshape(-1, 2).T
    center = expand_leading_dims((low + high) / 2, context)
    return (context - center) * expand_leading_dims(2 / (high - low), context)


def get_context_bin_centers(num_contexts: int) -> Float[np.ndarray, "context_bins contexts"]:
    """Return the corners of the scaled context range, or a fixed sample of 16 if there are more."""
    if 2**num_contexts > _MAX_CONTEXT_BINS:
        return np.random.default_rng(0).choice(np.array([-1, 1], np.float32), (_MAX_CONTEXT_BINS, num_contexts))
    return np.array(list(itertools.product([-1, 1], repeat=num_contexts)), np.float32)


def compute_context_bin_weights(
    context: Float[AnyArray, "batch contexts"], ranges: tuple[Range, ...]
) -> Float[Array, "batch context_bins"]:
    """Softly assign each context to the nearest bin centers. The weights sum to 1."""
    centers = get_context_bin_centers(len(ranges))
    return jax.nn.softmax(_BIN_SHARPNESS * scale_context(context, ranges) @ centers.T)


@stored_keys("means", "filled")
class Table(NamedTuple):
    """Exponential moving averages for each latent bin and context bin. They decay per sample, not per update."""

    means: Float[AnyArray, "latent_bins context_bins width"]
    # Rises from 0 to 1 as samples arrive, and corrects the bias towards the initial 0.
    fill_fraction: Float[AnyArray, "latent_bins context_bins"]

    @classmethod
    def empty(cls, regions: int, contexts: int, width: int) -> "Table":
        """Return a table with no samples.

        Args:
            regions: The number of latent bins, usually `setup.latents.region_count`.
            contexts: The number of context variables.
            width: The size of each mean.
        """
        shape = (regions, len(get_context_bin_centers(contexts)))
        return cls(np.zeros((*shape, width), np.float32), np.zeros(shape, np.float32))

    def update(
        self,
        values: Float[AnyArray, "batch width"],
        latent_weights: Float[AnyArray, "batch latent_bins"],
        context_weights: Float[AnyArray, "batch context_bins"],
        valid: Bool[AnyArray, " batch"],
        memory: float,
    ) -> "Table":
        """Add the `valid` entries of `values` to their bins. Each mean covers about the last `memory` samples."""
        weights = latent_weights[:, :, None] * context_weights[:, None, :] * valid[:, None, None]
        counts = weights.sum(0)
        batch_sums = jnp.einsum("nlc,nw->lcw", weights, jnp.where(valid[:, None], values, 0))
        batch_means = batch_sums / jnp.maximum(counts, EPSILON)[..., None]
        rate = -jnp.expm1(-counts / memory)
        fill_fraction = self.fill_fraction + rate * (1 - self.fill_fraction)
        step_size = rate / jnp.maximum(fill_fraction, EPSILON)
        return Table(self.means + step_size[..., None] * (batch_means - self.means), fill_fraction)

    def interpolate(
        self, context_weights: Float[AnyArray, "batch context_bins"]
    ) -> Float[Array, "batch latent_bins width"]:
        """Return every latent bin's mean at each sample's context."""
        return jnp.einsum("nc,lcw->nlw", context_weights, self.means)
