"""Plays random games of a turn-based task, to check that the turn passes and to infer its reward structure."""

import time
from collections.abc import Iterator
from contextlib import closing
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

from manyways.adapters.action_masks import sample_legal_action
from manyways.core.env import HostVectorEnv
from manyways.core.errors import InputError
from manyways.core.task import Task

_MAX_MOVES = 3000
_MAX_SECONDS = 10
_MIN_MOVES_FOR_ERROR = 50  # a slow game that reaches _MAX_SECONDS with fewer moves gives no evidence
_SUFFICIENT_GAMES = 24
_RETURN_TOLERANCE = 1e-5  # relative to the largest return


class _Progress(NamedTuple):
    """A game after one of its moves."""

    returns: Float[np.ndarray, " agents"]
    acting_agent_count: int  # the number of different agents that have moved
    is_over: bool


def check_turn_order(task: Task) -> None:
    """Raise InputError if the agents of `task` do not take turns in random games."""
    required_count = min(task.spec.agents, 2)
    move_count = 0
    with closing(task.env_factory.open(1)) as envs:
        for progress in _iterate_random_moves(task, envs):
            move_count += 1
            if progress.acting_agent_count >= required_count:
                return
    if move_count >= _MIN_MOVES_FOR_ERROR:
        movers = "only one agent moved in each game" if required_count > 1 else "the family's agent never moved"
        raise InputError(
            f"The turn never passes in {task.name}: in {move_count:,} random steps, {movers}. `step` must give the "
            "turn to the next agent, through `agent_selection` in PettingZoo or `current_player` in pgx."
        )


def infer_turn_based_rewards(task: Task) -> Literal["individual", "shared", "zero-sum"]:
    """Compare whole games' returns, since agents are rewarded at different moves. "zero-sum" includes constant sums."""
    if task.spec.agents == 1:
        return "individual"
    game_returns = []
    with closing(task.env_factory.open(1)) as envs:
        for progress in _iterate_random_moves(task, envs):
            if progress.is_over:
                game_returns.append(progress.returns)
            if progress.is_over and len(game_returns) >= _SUFFICIENT_GAMES and np.ptp(game_returns, axis=0).any():
                break
    returns = np.array(game_returns or [progress.returns])
    tolerance = _RETURN_TOLERANCE * np.abs(returns).max()
    if not returns.any():
        return "individual"
    if np.ptp(returns, axis=1).max() <= tolerance:
        return "shared"
    sums = returns.sum(1)
    # Returns that never vary have a constant sum too, which says nothing.
    is_constant_sum = np.ptp(sums) <= tolerance and np.ptp(returns, axis=0).max() > tolerance
    return "zero-sum" if is_constant_sum or np.abs(sums).max() <= tolerance else "individual"


def _iterate_random_moves(task: Task, envs: HostVectorEnv) -> Iterator[_Progress]:
    """Yield after each step of one game after another, until _MAX_MOVES or _MAX_SECONDS."""
    rng = np.random.default_rng(0)
    deadline = time.perf_counter() + _MAX_SECONDS
    is_over = True
    for _ in range(_MAX_MOVES):
        if is_over:
            context = task.context_to_dict(task.scale_uniform_to_contexts(rng.random((1, len(task.ranges)))))
            view = envs.reset(np.zeros(1, int), rng.integers(2**32, size=1, dtype=np.uint32), context)
            alive = np.asarray(view.alive)
            returns = np.zeros(task.spec.agents)
            has_moved = np.zeros(task.spec.agents, bool)
            step_count = 0
        has_moved |= (alive & view.acting)[0]
        mask = None if view.mask is None else np.asarray(view.mask)
        view, outcome = envs.step(sample_legal_action(task.actions, mask, alive.shape, rng), alive)
        returns = returns + np.where(alive, outcome.reward, 0)[0]
        ended = outcome.terminated if outcome.truncated is None else outcome.terminated | outcome.truncated
        alive = np.asarray(view.alive & ~ended)
        step_count += 1
        is_over = not alive.any() or step_count >= task.max_steps
        yield _Progress(returns, int(has_moved.sum()), is_over)
        if time.perf_counter() > deadline:
            return
