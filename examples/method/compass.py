"""A new method: each latent is a direction in feature space, and is rewarded for moving in that direction.

manyways train point --method examples/method/compass.py:Compass
"""

from collections.abc import Mapping

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

import manyways
from manyways.core.method import Lens, Setup
from manyways.core.transition import Transition


class Compass(manyways.Method):
    strength: float = 1.0  # a setting: --set method_args.strength=2

    def init(self, setup: Setup, obs_size: int, rng: np.random.Generator) -> tuple[np.ndarray, manyways.Table]:
        """Return the state: a fixed linear map from latents to directions, and each latent's mean features."""
        directions = rng.normal(size=(setup.latents.size, setup.features)).astype(np.float32)
        return directions, manyways.Table.empty(setup.latents.region_count, len(setup.contexts), setup.features)

    def streams(self, setup: Setup) -> tuple[manyways.Stream, ...]:
        """Declare one more reward stream, whose discounted sum the critic learns."""
        return (manyways.Stream("heading"),)

    def observe(self, state: tuple, steps: Transition, lens: Lens, key: PRNGKeyArray) -> tuple:
        directions, means = state
        return directions, lens.track(means, lens.features(steps), steps, memory=2000)

    def rewards(self, state: tuple, batch: Transition, lens: Lens) -> Mapping[str, Float[Array, "*batch"]]:
        """Reward the centered features, so that a latent gains nothing from longer or shorter episodes."""
        directions, means = state
        offset = lens.features(batch) - lens.own(means, batch)
        return {"heading": (offset * (batch.latent @ directions)).mean(-1)}

    def weights(self, state: tuple, batch: Transition, lens: Lens) -> Mapping[str, Float[Array, "*batch"]]:
        """Match the task advantage's std while the latent meets the target quality, and use 0 otherwise."""
        meets_target = lens.lookup(jnp.float32(lens.standing.quality >= lens.setup.aim), batch)
        return {"heading": self.strength * meets_target * lens.spreads["task"] / lens.spreads["heading"]}
