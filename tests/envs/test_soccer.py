"""Soccer is small enough to test on every state, and to solve by value iteration."""

import functools
import itertools

import jax
import numpy as np
import pytest
import soccer_reference as reference

from manyways.core.errors import InputError
from manyways.envs.soccer import PRESETS, Soccer
from manyways.envs.soccer.rules import State

MOVES = list(reference.DIRECTIONS)
STATE_INDICES = {state: index for index, state in enumerate(reference.STATES)}
SELF_PLAY_ENV = Soccer()


def jit_batched(function):
    compiled = jax.jit(jax.vmap(function), compiler_options={"xla_backend_optimization_level": 0})
    return lambda *inputs: jax.device_get(compiled(*inputs))


def pack_states(states):
    cells = np.array([state[:2] for state in states])
    return State(cells[..., 0], cells[..., 1], np.array([state[2] for state in states]))


def unpack_states(state):
    cells = np.stack([state.x, state.y], axis=-1).tolist()
    return [(tuple(a), tuple(b), ball) for (a, b), ball in zip(cells, state.ball.tolist(), strict=True)]


@functools.cache
def make_batched_step(env):
    return jit_batched(lambda *inputs: env.step(*inputs, {}))


def sample_initial_states(env):
    keys = jax.random.split(jax.random.key(0, impl="rbg"), 20_000)
    return unpack_states(jit_batched(lambda key: env.reset(key, {}))(keys))


def parse_board(board):
    """Parse a board on which the capital letter has the ball. It includes the columns of both goals."""
    cells = {symbol: (x - 1, y) for y, row in enumerate(board.split()) for x, symbol in enumerate(row)}
    return cells.get("A", cells.get("a")), cells.get("B", cells.get("b")), int("B" in cells)


def test_every_transition_matches_the_reference_implementation():
    cases = list(itertools.product(reference.STATES, MOVES, MOVES, (0, 1)))
    actions = np.array([[MOVES.index(reference.MIRROR[a]), MOVES.index(b)] for _, a, b, _ in cases])
    noise = np.array([[0.25 + first / 2, 0.5] for *_, first in cases])
    after, outcome = make_batched_step(SELF_PLAY_ENV)(pack_states([case[0] for case in cases]), actions, noise)
    states, rewards = zip(*(reference.apply_moves(state, (a, b), first) for state, a, b, first in cases), strict=True)
    assert unpack_states(after) == list(states)
    assert outcome.reward.tolist() == [[reward, -reward] for reward in rewards]
    assert outcome.terminated.tolist() == [[reward != 0] * 2 for reward in rewards]

    reached = list(set(states))
    obs = jit_batched(SELF_PLAY_ENV.view)(pack_states(reached)).obs
    np.testing.assert_allclose(obs, [[reference.observe(s, player) for player in (0, 1)] for s in reached], atol=1e-6)
    assert all(SELF_PLAY_ENV.spec.observation_space.contains(player_obs) for player_obs in obs.reshape(-1, 11))


@pytest.mark.parametrize(
    ("before", "moves", "first", "after", "reward"),
    [
        ("#.Ab..#", "right stand", 0, "#.aB..#", 0),  # walking into a player loses the ball
        ("#.Ab..#", "stand left", 0, "#.Ab..#", 0),  # and never gains it
        ("#.Ab..#", "right left", 0, "#.Ab..#", 0),
        ("#.Ab..#", "right right", 0, "#.a.B.#", 0),  # the second player still moves
        ("#.Ab..#", "right right", 1, "#..Ab.#", 0),
        ("#b...A#", "right stand", 0, "#b...A#", 0),  # row 0 has no goal
        ("####### .b...A.", "right right", 0, "####### .b....A", 1),
        ("####### .B...a.", "right left", 0, "####### B....a.", -1),  # only the ball crosses the line
        ("####### .A...b.", "left right", 0, "####### .A...b.", 0),  # no own goals
    ],
)
def test_collisions_and_goals_follow_the_rules(before, moves, first, after, reward):
    a, b = moves.split()
    action = np.array([[MOVES.index(reference.MIRROR[a]), MOVES.index(b)]])
    state, outcome = make_batched_step(SELF_PLAY_ENV)(
        pack_states([parse_board(before)]), action, np.array([[0.9 * first, 0.5]])
    )
    assert (unpack_states(state), outcome.reward[0, 0]) == ([parse_board(after)], reward)


def test_a_draw_ends_the_game_without_reward():
    for uniform, terminated in ((0.049, True), (0.051, False)):
        _, outcome = make_batched_step(SELF_PLAY_ENV)(
            pack_states([parse_board("#A..b.#")]), np.array([[4, 4]]), np.array([[0.0, uniform]])
        )
        assert (outcome.terminated.tolist(), outcome.reward.tolist()) == ([[terminated] * 2], [[0, 0]])


def test_features_are_in_each_players_own_frame():
    _, outcome = make_batched_step(SELF_PLAY_ENV)(
        pack_states([parse_board("#A....# ....b..")]), np.array([[1, 4]]), np.array([[0.0, 0.5]])
    )
    assert SELF_PLAY_ENV.spec.features == ("x", "y", "possession", "opponent_distance", "moved")
    assert outcome.features[0].tolist() == [[3, 3, 1, 3, 1], [3, 1, 0, 3, 0]]


def test_default_initial_states_are_uniform():
    states, counts = np.unique(
        [STATE_INDICES[state] for state in sample_initial_states(SELF_PLAY_ENV)], return_counts=True
    )
    halves = [itertools.product(columns, (1, 2)) for columns in ((0, 1), (3, 4))]
    assert {reference.STATES[index] for index in states} == set(itertools.product(*halves, (0, 1)))
    np.testing.assert_allclose(counts, 20_000 / 32, rtol=0.2)


@pytest.mark.parametrize(
    ("bot", "best", "random"),
    [
        ("straight", 736, -669),
        ("stand", 815, 32),
        ("oscillate-0", 791, 57),
        ("oscillate-1", 787, 57),
        ("random", 708, 0),
        ("rule-based", 281, -667),
    ],
)
def test_value_iteration_gives_the_reference_scores(bot, best, random):
    env = Soccer.parse(PRESETS[f"soccer/{bot}"][1])
    noise_values = [[first, 0.5, choice] for first in (0.25, 0.75) for choice in (0.1, 0.3, 0.5, 0.7, 0.9)]
    shape = (len(reference.STATES), len(MOVES), len(noise_values))
    state, action, noise_index = np.indices(shape).reshape(3, -1)
    before = jax.tree.map(lambda array: array[state], pack_states(reference.STATES))
    after, outcome = make_batched_step(env)(before, action[:, None], np.array(noise_values)[noise_index])
    next_indices = np.reshape([STATE_INDICES.get(state, 0) for state in unpack_states(after)], shape)
    reward = outcome.reward.reshape(shape)
    continue_probability = ~outcome.terminated.reshape(shape) * (1 - env.draw_probability)
    first = list({STATE_INDICES[state] for state in sample_initial_states(env)})  # equally likely

    for aggregate, expected in ((np.max, best), (np.mean, random)):
        value = np.zeros(len(reference.STATES))
        for _ in range(env.max_steps):
            value = aggregate((reward + continue_probability * value[next_indices]).mean(axis=2), axis=1)
        assert 1000 * value[first].mean() == pytest.approx(expected, abs=0.51)


def test_observation_against_a_bot_equals_player_b_in_self_play():
    env, states = Soccer(opponent="stand"), pack_states(reference.STATES)
    assert (env.spec.observation_space, env.spec.action_space) == (
        SELF_PLAY_ENV.spec.observation_space,
        SELF_PLAY_ENV.spec.action_space,
    )
    assert (env.spec.agents, SELF_PLAY_ENV.spec.agents, SELF_PLAY_ENV.spec.rewards) == (1, 2, "zero-sum")
    np.testing.assert_array_equal(jit_batched(env.view)(states).obs, jit_batched(SELF_PLAY_ENV.view)(states).obs[:, 1:])


def test_frame_depends_on_both_players_and_the_ball():
    boards = ["#A..b.#", "#a..B.#", "#.A.b.#", "#A...b#", "####### .b....A"]
    frames = [
        SELF_PLAY_ENV.draw(jax.tree.map(lambda array: array[0], pack_states([parse_board(board)])), {})
        for board in boards
    ]
    assert len({frame.tobytes() for frame in frames}) == len(boards)
    assert {(frame.dtype.name, frame.shape[2]) for frame in frames} == {("uint8", 3)}


def test_a_misspelled_opponent_gets_a_suggestion():
    with pytest.raises(InputError, match="Did you mean 'rule-based'"):
        Soccer.parse({"opponent": "rulebased"})
