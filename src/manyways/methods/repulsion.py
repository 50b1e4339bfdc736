"""The reward that DUPLEX and DOMiNO share: each member is repelled from its nearest neighbor in feature space."""

import jax.numpy as jnp
from jaxtyping import Array, Float
from pydantic import Field

from manyways.core.binned_means import Table
from manyways.core.config_base import Count
from manyways.core.method import Lens
from manyways.core.transition import Transition
from manyways.methods.finite_method import FiniteMethod
from manyways.numerics.array_types import AnyArray


class RepulsionMethod(FiniteMethod):
    """A method whose repulsion is phased in: members that are repelled too early learn the task slowly."""

    warmup: Count = Field(0, ge=0)  # in environment steps

    def get_warmup_factor(self, lens: Lens) -> Float[Array, ""] | int:
        """Return 0 during the first half of `warmup`, and then rise linearly to 1."""
        if not self.warmup:
            return 1
        step_count = lens.standing.features.count
        return jnp.clip(2 * step_count / self.warmup - 1, 0, 1)


def compute_nearest_neighbor_offset(
    means: Float[Array, "batch members features"], latent: Float[AnyArray, "batch members"]
) -> Float[Array, "batch features"]:
    """Return m_i - m_j, where i is each transition's member and j the member whose mean features are nearest."""
    offsets = (latent[..., None] * means).sum(1, keepdims=True) - means
    nearest_index = jnp.where(latent > 0, jnp.inf, (offsets**2).sum(-1)).argmin(1)
    return jnp.take_along_axis(offsets, nearest_index[:, None, None], 1)[:, 0]


def standardize_table(feature_means: Table, lens: Lens) -> Table:
    return feature_means._replace(means=lens.standing.features.standardize(feature_means.means))


def compute_repulsion_reward(
    feature_means: Table, direction: Float[Array, "batch features"], batch: Transition, lens: Lens
) -> Float[Array, " batch"]:
    """Return (phi - m_i) . direction / dim(phi), where phi is the step's features and m_i its member's mean.

    Subtracting m_i centers the reward, so that it favors neither shorter nor longer episodes.
    """
    centered_features = lens.features(batch) - lens.own(standardize_table(feature_means, lens), batch)
    return (centered_features * direction).mean(-1)
