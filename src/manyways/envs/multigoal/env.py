"""MultiGoal dynamics and rendering."""

from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt8
from PIL import Image, ImageDraw
from pydantic import Field

from manyways.core.config_base import Settings
from manyways.core.env import Context, Env, Outcome, Spec, View
from manyways.envs.scalar_types import IntScalar
from manyways.numerics.stored_keys import stored_keys

GRID_SIZE = 21
CENTER = 10
EPISODE_LENGTH = 20
GOAL_OFFSET = 8
GOAL_NAMES = ("north_west", "north_east", "south_west", "south_east")
GOALS = CENTER + GOAL_OFFSET * np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]])  # (x, y), y downwards
MOVES = np.array([[0, -1], [0, 1], [-1, 0], [1, 0]])  # up, down, left, right


@stored_keys("position", "fed", "stock", "clock")
class State(NamedTuple):
    position: Int[Array, "agents 2"]
    fed: Bool[Array, " agents"]
    meals_left: Int[Array, " goals"]
    step_count: IntScalar


class MultiGoal(Settings, Env):
    agents: int = Field(40, ge=1, le=10_000)
    meals: int = Field(10, ge=0, le=10_000)

    @cached_property
    def spec(self) -> Spec:
        return Spec(
            observation_space=spaces.Box(0, 1, (2 * GRID_SIZE,)),
            action_space=spaces.Discrete(len(MOVES)),
            agents=self.agents,
            max_steps=EPISODE_LENGTH,
            features=("east", "south", *(f"at_{name}" for name in GOAL_NAMES)),
            rewards="individual",
            noise=1,
            fps=4,
        )

    def reset(self, key: PRNGKeyArray, context: Context) -> State:
        position = jnp.full((self.agents, 2), CENTER)
        return State(position, jnp.zeros(self.agents, bool), jnp.full(len(GOALS), self.meals), jnp.int32(0))

    def view(self, state: State) -> View:
        obs = jax.nn.one_hot(state.position, GRID_SIZE).reshape(self.agents, -1)
        return View(obs, jnp.ones(self.agents, bool))

    def step(
        self, state: State, action: Int[Array, " agents"], noise: Float[Array, "1"], context: Context
    ) -> tuple[State, Outcome]:
        position = jnp.clip(state.position + jnp.asarray(MOVES)[action], 0, GRID_SIZE - 1)
        at_goal = (position[:, None] == GOALS[None]).all(-1)
        # Simultaneous arrivals are served in cyclic slot order after a random slot, so that no slot is favored.
        last_slot = (noise[0] * self.agents).astype(jnp.int32)
        waiting = at_goal & ~state.fed[:, None]
        waiting_count = waiting.cumsum(0)
        is_after_last_slot = (jnp.arange(self.agents) > last_slot)[:, None]
        wraparound = jnp.where(is_after_last_slot, 0, waiting_count[-1:])
        queue_position = waiting_count - waiting_count[last_slot][None] + wraparound
        served = waiting & (queue_position <= state.meals_left[None])
        state = State(position, state.fed | served.any(1), state.meals_left - served.sum(0), state.step_count + 1)
        terminated = jnp.full(self.agents, state.step_count >= EPISODE_LENGTH)
        features = jnp.concatenate([position - CENTER, at_goal], -1).astype(jnp.float32)
        return state, Outcome((state.fed & terminated).astype(jnp.float32), terminated, features)

    def draw(self, state: State, context: Context) -> UInt8[np.ndarray, "height width 3"]:
        cell_pixels = 30
        image = Image.new("RGB", (GRID_SIZE * cell_pixels, GRID_SIZE * cell_pixels), "#f7f5f0")
        painter = ImageDraw.Draw(image)
        for line in range(0, GRID_SIZE * cell_pixels, cell_pixels):
            painter.line([(line, 0), (line, GRID_SIZE * cell_pixels)], "#e6e2d8")
            painter.line([(0, line), (GRID_SIZE * cell_pixels, line)], "#e6e2d8")
        for (x, y), meals_left in zip(GOALS * cell_pixels, state.meals_left, strict=True):
            painter.rounded_rectangle(
                [x - 8, y - 8, x + cell_pixels + 8, y + cell_pixels + 8], 8, "#9bd39b" if meals_left else "#cfcabe"
            )
        # A fixed offset for each agent keeps agents that share a cell visible.
        offsets = np.random.default_rng(0).uniform(0.15, 0.85, (self.agents, 2))
        for pixel, fed in zip((state.position + offsets) * cell_pixels, state.fed, strict=True):
            painter.circle(tuple(pixel), 7, "#1d7a46" if fed else "#e08e45", "white")
        return np.asarray(image.reduce(2))
