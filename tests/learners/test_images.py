import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from probes import SMALL_PPO

import manyways
from manyways import Env, Outcome, Spec, View


def make_image(side):
    return (200 * (jnp.arange(12)[None, :, None] // 6 == side) + jnp.zeros((12, 1, 3))).astype(jnp.uint8)


class LitSideEnv(Env):
    """One half of the image is bright, and the reward is 1 for the action that names that side."""

    spec = Spec(spaces.Box(0, 255, (12, 12, 3), np.uint8), spaces.Discrete(2), max_steps=1)

    def reset(self, key, context):
        return jax.random.randint(key, (), 0, 2)

    def view(self, side):
        return View(make_image(side)[None], jnp.ones(1, bool))

    def step(self, side, action, noise, context):
        return side, Outcome(jnp.float32(action == side), jnp.ones(1, bool), jnp.zeros((1, 0)))


def test_a_policy_learns_from_pixels():
    def measure_accuracy(steps):
        family = manyways.train(
            LitSideEnv(), method="plain", steps=steps, quality=0, settings=SMALL_PPO, progress=False
        )
        rng = np.random.default_rng(0)
        latent = family.sample(1, 0)[0]
        return np.mean([family.act(make_image(side), latent, rng=rng) == side for side in (0, 1) * 50])

    assert measure_accuracy(1) < 0.7 < 0.95 < measure_accuracy(10_000)
