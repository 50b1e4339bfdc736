"""Six scripted opponents. Each controls player A, and acts in the pitch frame."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from manyways.envs.scalar_types import BoolScalar, FloatScalar, IntScalar
from manyways.envs.soccer.rules import DOWN, LEFT, NUM_MOVES, NUM_ROWS, RIGHT, STAND, UP, A, B, State


class Bot(NamedTuple):
    description: str
    act: Callable[[State, FloatScalar], IntScalar]  # (state, uniform sample) -> move
    start: tuple[int, int, int] | None = None  # (x, y, ball owner); None for the default initial state


def _act_oscillating(state: State, uniform: FloatScalar) -> IntScalar:
    return jnp.where(state.y[A] == 2, UP, DOWN)


def _act_rule_based(state: State, uniform: FloatScalar) -> IntScalar:
    dx = state.x[B] - state.x[A]
    dy = state.y[B] - state.y[A]
    row = state.y[A]
    defensive_move = _select_first([(dx < 0, LEFT), (dy > 0, DOWN), (dy < 0, UP), (dx > 1, RIGHT)], STAND)
    blocked = (dx == 1) & (dy == 0)
    dodge = _act_oscillating(state, uniform)
    offensive_move = _select_first([(row == 0, DOWN), (row == NUM_ROWS - 1, UP), (blocked, dodge)], RIGHT)
    return jnp.where(state.ball == A, offensive_move, defensive_move)


def _select_first(cases: list[tuple[BoolScalar, IntScalar | int]], default: int) -> IntScalar:
    """Return the move of the first case whose condition is true, or `default`."""
    selected = jnp.asarray(default)
    for condition, move in reversed(cases):
        selected = jnp.where(condition, move, selected)
    return selected


BOTS = {
    "straight": Bot("starts with the ball and runs at the goal", lambda *_: jnp.int32(RIGHT), (0, 1, A)),
    "stand": Bot("stands in front of its goal", lambda *_: jnp.int32(STAND), (0, 1, B)),
    "oscillate-0": Bot("moves up and down its goal line", _act_oscillating, (0, 1, B)),
    "oscillate-1": Bot("moves up and down one column out from its goal", _act_oscillating, (1, 1, B)),
    "random": Bot("moves at random", lambda _, uniform: (NUM_MOVES * uniform).astype(jnp.int32)),
    "rule-based": Bot("marks its opponent and dribbles around it", _act_rule_based),
}
