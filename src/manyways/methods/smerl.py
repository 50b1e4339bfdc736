"""SMERL (Kumar et al., 2020)."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from manyways.core.method import Lens
from manyways.core.transition import Transition
from manyways.methods.discriminator import DiscriminatorMethod
from manyways.methods.finite_method import FiniteMethod


class Smerl(FiniteMethod, DiscriminatorMethod):
    """DIAYN's bonus, given only in episodes that meet the quality threshold, and never to the anchor."""

    def compute_bonus(self, score: Float[Array, " batch"], batch: Transition, lens: Lens) -> Float[Array, " batch"]:
        assert batch.final_return is not None, "learners set final_return before they call `rewards`"
        statistics = lens.standing
        context_weights = lens.setup.compute_context_weights(batch.context)
        anchor_return = statistics.returns.interpolate(context_weights)[:, 0, 0]
        random_return = statistics.random_returns.interpolate(context_weights)[:, 0, 0]
        # An unfinished episode uses its member's recent mean return.
        recent_return = lens.own(statistics.returns, batch)[:, 0]
        episode_return = jnp.where(jnp.isnan(batch.final_return), recent_return, batch.final_return)
        required_gain = lens.setup.floor * (anchor_return - random_return)
        meets_threshold = (anchor_return > random_return) & (episode_return - random_return >= required_gain)
        is_not_anchor = batch.latent[:, 0] == 0
        return jnp.where(meets_threshold & is_not_anchor, score, 0)
