"""The results of the latest training episodes, which member selection reuses."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from manyways.core.transition import Transition
from manyways.numerics.array_types import AnyArray
from manyways.numerics.stored_keys import stored_keys

_CAPACITY = 2048


@stored_keys("latents", "returns", "features", "progress", "next_index")
class EpisodeLog(NamedTuple):
    """A ring buffer with one row for each agent episode."""

    latents: Float[AnyArray, "rows latent"]
    returns: Float[AnyArray, " rows"]
    features: Float[AnyArray, "rows features"]
    progress: Float[AnyArray, " rows"]  # of the run when the episode ended; -1 in an unused row
    next_index: Int[AnyArray, ""]

    @classmethod
    def initialize(cls, latent_size: int, feature_count: int) -> "EpisodeLog":
        return cls(
            latents=np.zeros((_CAPACITY, latent_size), np.float32),
            returns=np.zeros(_CAPACITY, np.float32),
            features=np.zeros((_CAPACITY, feature_count), np.float32),
            progress=np.full(_CAPACITY, -1, np.float32),
            next_index=np.zeros((), np.int32),
        )

    def add(
        self, steps: Transition, features: Float[Array, "batch features"], progress: Float[AnyArray, ""] | float
    ) -> "EpisodeLog":
        """Add the episodes that end in `steps`, where `features` holds their values."""
        ended = steps.ended & steps.valid
        ranks = jnp.cumsum(ended) - 1
        is_stored = ended & (ranks < _CAPACITY)
        indices = jnp.where(is_stored, (self.next_index + ranks) % _CAPACITY, _CAPACITY)

        def write(rows: AnyArray, values: AnyArray | float) -> Array:
            return jnp.asarray(rows).at[indices].set(values, mode="drop")

        return EpisodeLog(
            latents=write(self.latents, steps.latent),
            returns=write(self.returns, steps.earned),
            features=write(self.features, features),
            progress=write(self.progress, progress),
            next_index=((self.next_index + is_stored.sum()) % _CAPACITY).astype(jnp.int32),
        )

    def select_since(self, min_progress: float) -> "EpisodeLog":
        """Return the latest unbroken series of episodes that ended at `min_progress` or later, as NumPy arrays.

        An extension of a run moves its progress back, so older rows can have a higher progress than newer ones.
        """
        log = jax.device_get(self)
        newest_first = (int(log.next_index) - 1 - np.arange(_CAPACITY)) % _CAPACITY
        progress = log.progress[newest_first]
        is_recent = (progress >= min_progress) & (np.diff(progress, prepend=np.inf) <= 0)
        rows = newest_first[np.logical_and.accumulate(is_recent)]
        return EpisodeLog(
            log.latents[rows], log.returns[rows], log.features[rows], log.progress[rows], np.zeros((), int)
        )
