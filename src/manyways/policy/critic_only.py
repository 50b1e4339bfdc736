"""The observation keys that only the critics observe."""

from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, Num

from manyways.core.observation_layout import ObsLayout


@dataclass(frozen=True)
class CriticOnlyColumns:
    """Splits flat observations in the layout `training_obs`. The stacked history of `actor_obs` may follow them."""

    training_obs: ObsLayout
    actor_obs: ObsLayout

    @cached_property
    def layout(self) -> ObsLayout:
        """The layout of the result of `select`."""
        return ObsLayout.from_space(spaces.Tuple([space for _, _, space in self._parts]), "critic-only observation")

    def select(self, obs: Num[Array, "*batch obs"]) -> Num[Array, "*batch critic_only"]:
        return jnp.concatenate([obs[..., start:end] for start, end, _ in self._parts], -1)

    def remove(self, obs: Num[Array, "*batch obs"]) -> Num[Array, "*batch actor_obs"]:
        if obs.shape[-1] == self.actor_obs.size:  # from an environment that does not have the critic-only keys
            return obs
        starts = [0, *(end for _, end, _ in self._parts)]
        ends = [*(start for start, _, _ in self._parts), obs.shape[-1]]
        return jnp.concatenate([obs[..., start:end] for start, end in zip(starts, ends, strict=True)], -1)

    @cached_property
    def _parts(self) -> list[tuple[int, int, spaces.Space]]:
        return self.training_obs.find_missing_parts(self.actor_obs)
