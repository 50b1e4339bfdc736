"""ADAP (Derek and Isola, NeurIPS 2021): a penalty on the similarity of different latents' action distributions."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, PRNGKeyArray, PyTree
from pydantic import Field

from manyways.core.latents import Finite, LatentSpace
from manyways.core.method import Lens, Method
from manyways.core.transition import Transition
from manyways.methods.anchor_distillation import stop_anchor_gradient
from manyways.numerics.array_types import AnyArray
from manyways.numerics.arrays import EPSILON
from manyways.policy.distribution import Distribution

_MIN_UNIFORM = 1e-6  # keeps the inverse error function finite


class Adap(Method):
    """The paper's method. `AdapWithFloor` extends it to runs with a quality threshold.

    loss = learner loss + alpha * mean over states s and latents i != j of exp(-KL(pi(s, z_i) || pi(s, z_j)))
    """

    alpha: float = Field(0.1, ge=0)
    sampled_latents: int = Field(10, ge=2, le=256)
    sampled_states: int = Field(30, ge=1, le=4096)
    smoothing: float = Field(0.05, ge=0)

    def penalty(self, state: PyTree, batch: Transition, lens: Lens, key: PRNGKeyArray) -> ArrayLike:
        space = lens.setup.latents
        # One call to the generator supplies both the states and the latents, which is faster than two.
        sample_count = self.sampled_states + self.sampled_latents * space.size
        uniform = jax.random.uniform(key, (sample_count,), minval=_MIN_UNIFORM)
        state_indices = (uniform[: self.sampled_states] * len(batch.valid)).astype(jnp.int32)
        latents = _sample_latents(space, uniform[self.sampled_states :])

        distribution = lens.distribution(batch.take(state_indices[None]), latents[:, None])
        if isinstance(space, Finite):
            distribution = stop_anchor_gradient(distribution)

        off_diagonal = 1 - np.eye(len(latents), dtype=np.float32)
        pair_weights = self.get_pair_alphas(state, latents, space) * off_diagonal
        pair_count = max(len(latents) * (len(latents) - 1), EPSILON)
        similarity = compute_policy_similarity(distribution, self.smoothing, batch.valid[state_indices])
        return (pair_weights * similarity).sum() / pair_count

    def get_pair_alphas(
        self, state: PyTree, latents: Float[Array, "latents latent"], space: LatentSpace
    ) -> Float[Array, "latents latents"]:
        """Return the weight of each pair of latents in the penalty."""
        return jnp.full((len(latents), len(latents)), self.alpha)


def compute_policy_similarity(
    distribution: Distribution, smoothing: float, valid: Bool[AnyArray, " states"]
) -> Float[Array, "latents latents"]:
    """Return the mean of exp(-KL(p_i || p_j)) over valid states. `distribution` has leading axes [latents, states]."""
    similarity = jnp.exp(-distribution.smoothed(smoothing).pairwise_kl())
    return (similarity * valid[None, None]).sum(-1) / jnp.maximum(valid.sum(), 1)


def _sample_latents(space: LatentSpace, uniform: Float[Array, " samples"]) -> Float[Array, "latents latent"]:
    """Return all latents of a finite space, or uniformly distributed points on a sphere."""
    if isinstance(space, Finite):
        return jnp.asarray(space.all_latents)
    normal = jax.lax.erf_inv(2 * uniform - 1)
    return space.project(normal.reshape(-1, space.size))
