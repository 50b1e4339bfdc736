"""The state and transition function of Markov Soccer. Player A attacks to the right and B to the left."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from manyways.envs.scalar_types import IntScalar
from manyways.numerics.stored_keys import stored_keys

NUM_COLUMNS = 5
NUM_ROWS = 4
GOAL_ROWS = (1, 2)
A, B = 0, 1
NUM_MOVES = 5
RIGHT, LEFT, DOWN, UP, STAND = range(NUM_MOVES)
GOAL_COLUMN = np.array([NUM_COLUMNS, -1], np.int32)  # where each player scores


@stored_keys("x", "y", "ball")
class State(NamedTuple):
    x: Int[Array, "2"]
    y: Int[Array, "2"]  # down is y + 1
    ball: IntScalar  # the owner: A or B


def make_initial_state(uniform: Float[Array, "5"]) -> State:
    """Return the default initial state, given five uniform samples."""
    coin_flips = (uniform < 0.5).astype(jnp.int32)
    return State(x=coin_flips[:2] + np.array([0, NUM_COLUMNS - 2], np.int32), y=coin_flips[2:4] + 1, ball=coin_flips[4])


def apply_moves(state: State, moves: Int[Array, "2"], first_player: IntScalar) -> tuple[State, Float[Array, "2"]]:
    """Move `first_player`, then the other player. Return the next state and the rewards: +1 and -1 for a goal."""
    for player in (first_player, 1 - first_player):
        state = _move_player(state, moves, player)
    scored = (state.x == GOAL_COLUMN).astype(jnp.float32)
    return state, scored - scored[::-1]


def _move_player(state: State, moves: Int[Array, "2"], player: IntScalar) -> State:
    acting = (jnp.arange(2) == player) & ~jnp.any(state.x == GOAL_COLUMN)
    x = state.x + (moves == RIGHT) - (moves == LEFT)
    y = state.y + (moves == DOWN) - (moves == UP)
    collides = (x == state.x[::-1]) & (y == state.y[::-1])
    on_pitch = (x >= 0) & (x < NUM_COLUMNS) & (y >= 0) & (y < NUM_ROWS)
    scores = (state.ball == player) & (x == GOAL_COLUMN) & (y >= GOAL_ROWS[0]) & (y <= GOAL_ROWS[1])
    is_moved = acting & ~collides & (on_pitch | scores)
    ball = jnp.where(jnp.any(acting & collides), 1 - player, state.ball)
    return State(jnp.where(is_moved, x, state.x), jnp.where(is_moved, y, state.y), ball)
