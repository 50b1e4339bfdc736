"""CartPole dynamics and rendering.

The state is (x, velocity, angle, angular velocity), followed by this step's four sensor errors if
`observation_noise` is set.
"""

import math
from functools import cached_property
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Float, Int, PRNGKeyArray, UInt8
from PIL import Image, ImageDraw
from pydantic import Field

from manyways.core.config_base import Settings
from manyways.core.env import Context, Env, Outcome, Range, Spec, View

CART_MASS = 1.0
POLE_MASS = 0.1
FORCE = 10.0
DT = 0.02
X_LIMIT = 2.4
ANGLE_LIMIT = math.radians(12)
INITIAL_HALF_RANGE = 0.05  # each state variable starts uniform in ± this


class CartPole(Settings, Env):
    pays: Literal["balance", "left", "right"] = "balance"  # the reward per step: 1, -x or +x
    max_steps: int = Field(200, ge=1)
    observation_noise: float = Field(0.0, ge=0)  # half-range of the uniform noise on each observation
    reward_scale: float = 1.0

    @cached_property
    def spec(self) -> Spec:
        high = np.array([2 * X_LIMIT, np.inf, 2 * ANGLE_LIMIT, np.inf], np.float32) + self.observation_noise
        return Spec(
            observation_space=spaces.Box(-high, high),
            action_space=spaces.Discrete(2),
            max_steps=self.max_steps,
            features=("position", "speed", "lean", "wobble"),
            contexts={"gravity": Range(9.8, 9.8), "length": Range(0.5, 0.5)},
            noise=4 if self.observation_noise else 0,
            fps=1 / DT,
        )

    def reset(self, key: PRNGKeyArray, context: Context) -> Float[Array, " state"]:
        half_ranges = np.array([INITIAL_HALF_RANGE, self.observation_noise], np.float32)
        half_ranges = np.repeat(half_ranges, 4)[: 4 + self.spec.noise]
        return jnp.asarray(half_ranges) * jax.random.uniform(key, half_ranges.shape, minval=-1, maxval=1)

    def view(self, state: Float[Array, " state"]) -> View:
        obs = state[:4] + state[4:] if self.observation_noise else state
        return View(obs[None], jnp.ones(1, bool))

    def step(
        self, state: Float[Array, " state"], action: Int[Array, "1"], noise: Float[Array, " noise"], context: Context
    ) -> tuple[Float[Array, " state"], Outcome]:
        x, velocity, angle, angular_velocity = state[:4]
        half_length = context["length"]
        total_mass = CART_MASS + POLE_MASS
        cos = jnp.cos(angle)
        sin = jnp.sin(angle)
        force_per_mass = (
            FORCE * (2 * action[0] - 1) + POLE_MASS * half_length * angular_velocity**2 * sin
        ) / total_mass
        effective_length = half_length * (4 / 3 - POLE_MASS * cos**2 / total_mass)
        angular_acceleration = (context["gravity"] * sin - cos * force_per_mass) / effective_length
        acceleration = force_per_mass - POLE_MASS * half_length * angular_acceleration * cos / total_mass
        physical_state = state[:4] + DT * jnp.stack([velocity, acceleration, angular_velocity, angular_acceleration])
        x, velocity, angle, angular_velocity = physical_state
        terminated = (jnp.abs(x) > X_LIMIT) | (jnp.abs(angle) > ANGLE_LIMIT)
        reward = self.reward_scale * {"balance": jnp.ones(()), "left": -x, "right": x}[self.pays]
        features = jnp.stack([x, jnp.abs(velocity), angle, jnp.abs(angular_velocity)])
        state = jnp.concatenate([physical_state, self.observation_noise * (2 * noise - 1)])
        return state, Outcome(reward[None], terminated[None], features[None])

    def draw(self, state: Float[np.ndarray, " state"], context: Context) -> UInt8[np.ndarray, "height width 3"]:
        width, height = 640, 320
        rail_y = 250
        scale = 120
        image = Image.new("RGB", (width, height), "#f7f5f0")
        painter = ImageDraw.Draw(image)
        x = width / 2 + scale * float(state[0])
        pole_length = 2 * scale * float(context["length"])
        tip = (x + pole_length * math.sin(state[2]), rail_y - 16 - pole_length * math.cos(state[2]))
        painter.line([(width / 2 - scale * X_LIMIT, rail_y), (width / 2 + scale * X_LIMIT, rail_y)], "#9a958a", 3)
        painter.line([(width / 2, rail_y), (width / 2, rail_y + 26)], "#9a958a", 2)
        painter.rounded_rectangle([x - 30, rail_y - 18, x + 30, rail_y + 12], 6, "#2f4858")
        painter.line([(x, rail_y - 16), tip], "#e08e45", 9)
        return np.asarray(image.reduce(2))
