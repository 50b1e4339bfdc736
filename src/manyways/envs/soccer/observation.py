"""Observations and features in each player's frame. A's is rotated by 180 degrees, so both attack to the left."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from manyways.envs.soccer.rules import GOAL_COLUMN, GOAL_ROWS, NUM_COLUMNS, NUM_ROWS, STAND, A, B, State

SIZE = 11
FEATURES = ("x", "y", "possession", "opponent_distance", "moved")
_IS_ROTATED = np.array([True, False])


def compute_observations(state: State) -> Float[Array, "2 obs"]:
    """Return the offsets player-to-goal, opponent-to-goal and player-to-opponent, then ball possession."""
    x, y = _to_player_frame(state.x, state.y)
    opponent_x, opponent_y = _to_player_frame(state.x[::-1], state.y[::-1])
    offsets = [component for row in GOAL_ROWS for component in (GOAL_COLUMN[B] - x, row - y)]
    offsets += [component for row in GOAL_ROWS for component in (GOAL_COLUMN[A] - opponent_x, row - opponent_y)]
    offsets += [opponent_x - x, opponent_y - y]
    scaled = [offset / NUM_COLUMNS for offset in offsets]
    return jnp.stack([*scaled, state.ball == jnp.arange(2)], axis=-1, dtype=jnp.float32)


def to_pitch_frame(action: Int[Array, "2"]) -> Int[Array, "2"]:
    """Convert both players' actions to the pitch frame. Opposite directions differ in their lowest bit."""
    return jnp.where(_IS_ROTATED & (action != STAND), action ^ 1, action)


def compute_features(state: State, next_state: State) -> Float[Array, "2 features"]:
    distance = jnp.abs(next_state.x - next_state.x[::-1]) + jnp.abs(next_state.y - next_state.y[::-1])
    moved = (next_state.x != state.x) | (next_state.y != state.y)
    values = [*_to_player_frame(next_state.x, next_state.y), next_state.ball == jnp.arange(2), distance, moved]
    return jnp.stack(values, axis=-1, dtype=jnp.float32)


def _to_player_frame(x: Int[Array, "2"], y: Int[Array, "2"]) -> tuple[Int[Array, "2"], Int[Array, "2"]]:
    return jnp.where(_IS_ROTATED, NUM_COLUMNS - 1 - x, x), jnp.where(_IS_ROTATED, NUM_ROWS - 1 - y, y)
