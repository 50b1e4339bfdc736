"""The dynamics and reward of `point`."""

from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jaxtyping import Array, Float, PRNGKeyArray, UInt8
from pydantic import Field

from manyways.core.config_base import Settings
from manyways.core.env import Context, Env, Outcome, Range, Spec, View
from manyways.envs.point import field, rendering
from manyways.envs.scalar_types import FloatScalar
from manyways.numerics.stored_keys import stored_keys

MAX_SPEED = 0.05  # per step, along each axis
VELOCITY_GAIN = 0.3  # fraction of the error to the commanded velocity that one step removes
PROGRESS_REWARD = 5.0  # per unit of distance; the start is 2 from the goal


@stored_keys("position", "velocity")
class State(NamedTuple):
    position: Float[Array, "2"]
    velocity: Float[Array, "2"]  # as a fraction of TOP_SPEED


class Point(Settings, Env):
    """The axes are controlled independently, so a lateral detour takes no time and four routes have equal return."""

    steps: int = Field(64, ge=1)
    start_noise: float = Field(0.05, ge=0, le=0.15)
    step_cost: float = Field(0.15, ge=0)
    mud_cost: float = Field(0.75, ge=0)
    goal_reward: float = Field(5.0, ge=0)

    @cached_property
    def spec(self) -> Spec:
        return Spec(
            observation_space=Box(-np.inf, np.inf, (4,), np.float32),
            action_space=Box(-1.0, 1.0, (2,), np.float32),
            max_steps=self.steps,
            features=("x", "y"),
            contexts={"wind": Range(-0.25, 0.25)},
            fps=15.0,
            interpolate_frames=True,
        )

    def reset(self, key: PRNGKeyArray, context: Context) -> State:
        jitter = jax.random.uniform(key, (2,), minval=-self.start_noise, maxval=self.start_noise)
        return State(jitter + field.START, jnp.zeros(2))

    def view(self, state: State) -> View:
        return View(jnp.concatenate([state.position, state.velocity])[None], jnp.ones(1, bool))

    def step(
        self, state: State, action: Float[Array, "1 2"], noise: Float[Array, "0"], context: Context
    ) -> tuple[State, Outcome]:
        commanded = action[0] + context["wind"] * jnp.array([0.0, 1.0])
        velocity = state.velocity + VELOCITY_GAIN * (commanded - state.velocity)
        position = field.apply_displacement(state.position, MAX_SPEED * velocity)
        arrived = _compute_goal_distance(position) < field.GOAL_HALF_SIDE
        reward = (
            PROGRESS_REWARD * (_compute_goal_distance(state.position) - _compute_goal_distance(position))
            + self.goal_reward * arrived
            - self.mud_cost * field.is_in_mud(position)
            - self.step_cost
        )
        state = State(position, (position - state.position) / MAX_SPEED)
        return state, Outcome(reward[None], arrived[None], position[None])

    def draw(self, state: State, context: Context) -> UInt8[np.ndarray, "height width 3"]:
        return rendering.render_frame(np.asarray(state.position), np.asarray(state.velocity), float(context["wind"]))


def _compute_goal_distance(position: Float[Array, "2"]) -> FloatScalar:
    # The Chebyshev distance determines the remaining time. With discounting, a Euclidean one would favor inner lanes.
    return jnp.max(jnp.abs(position - field.GOAL))
