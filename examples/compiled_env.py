"""A compiled environment: move away from the origin of a line, in either direction, with actions that can fail.

manyways train examples/compiled_env.py:Line --steps 200k
"""

import jax.numpy as jnp
from gymnasium import spaces
from jaxtyping import Array, Float, Int, PRNGKeyArray

from manyways import Env, Outcome, Range, Spec, View


class Line(Env):
    spec = Spec(
        observation_space=spaces.Box(-20, 20, (1,)),
        action_space=spaces.Discrete(2),
        max_steps=20,
        features=("position",),
        contexts={"slip": Range(0.1, 0.1)},
        noise=1,
    )

    def reset(self, key: PRNGKeyArray, context: dict) -> Float[Array, "1"]:
        return jnp.zeros(1)

    def view(self, position: Float[Array, "1"]) -> View:
        return View(obs=position[:, None], alive=jnp.ones(1, bool))

    def step(
        self, position: Float[Array, "1"], action: Int[Array, "1"], noise: Float[Array, "1"], context: dict
    ) -> tuple:
        position = position + (2 * action - 1) * (noise >= context["slip"])
        arrived = jnp.abs(position) >= 5
        return position, Outcome(reward=arrived - 0.05, terminated=arrived, features=position[:, None])
