"""Random rollouts, compared with the reference implementation and with the returns of the authors' simulator."""

from collections import Counter

import jax
import numpy as np
import pytest
from farmworld_helpers import get_coordinates, make_batched_step, make_preset, sample_initial_states
from farmworld_reference import ReferenceFarmworld

# Dense configurations, so that hits and moves conflict often.
DENSE_CONFIGS = {
    "fights, niches and poison": {
        "rows": 4,
        "columns": 6,
        "niche": True,
        "agents": {"count": 11, "health": 14, "damage": 5, "food": 6},
        "chickens": {"count": 4, "health": 1, "food": -7, "cooldown": 0, "move_probability": 0.5},
        "towers": {"count": 5, "food": 9, "cooldown": 2},
        "actions": ["attack", "mine", "right", "left", "down", "up"],
    },
    "fences and shared food": {
        "map": """
            .......
            .#T#.T.
            ...T..#
        """,
        "share_food": True,
        "observation": "diamond",
        "radius": 3,
        "reward": 1.0,
        "agents": {"count": 10, "health": 60, "hunger": 2},
        "chickens": {"count": 3},
        "towers": {"health": 2, "cooldown": 0},
        "actions": ["up", "down", "left", "right", "mine", "attack", "wait"],
    },
}


@pytest.mark.parametrize("config_name", DENSE_CONFIGS)
def test_random_rollouts_match_the_reference_implementation(config_name):
    env = make_preset("farmworld", **DENSE_CONFIGS[config_name])
    num_envs = 48
    rng = np.random.default_rng(0)
    spec = env.spec
    step = make_batched_step(env)
    state = sample_initial_states(env, num_envs)
    references = [
        ReferenceFarmworld(env, *instance)
        for instance in zip(get_coordinates(env, state).tolist(), state.facing, strict=True)
    ]
    weights = np.array([3 if action in ("mine", "attack") else 1 for action in env.actions])
    event_counts = Counter()
    for step_index in range(36):
        # Every third step favors moves, to produce long chains of adjacent movers.
        action_weights = weights if step_index % 3 else 1 / weights**2
        actions = rng.choice(len(action_weights), (num_envs, spec.agents), p=action_weights / action_weights.sum())
        noise = rng.random((num_envs, spec.noise), np.float32)
        state, outcome, view = step(state, actions, noise)
        rewards, died, events = zip(*map(ReferenceFarmworld.step, references, actions, noise), strict=True)

        np.testing.assert_allclose(outcome.reward, rewards, rtol=1e-6)
        np.testing.assert_array_equal(outcome.terminated, died)
        features = [
            [[name in agent_events for name in spec.features] for agent_events in instance] for instance in events
        ]
        np.testing.assert_array_equal(outcome.features, features)
        np.testing.assert_array_equal(
            get_coordinates(env, state), [[unit.cell for unit in reference.units] for reference in references]
        )
        np.testing.assert_array_equal(
            view.alive, [[agent.health > 0 for agent in reference.agents] for reference in references]
        )
        expected = [
            reference.observe(agent) for reference in references for agent in reference.agents if agent.health > 0
        ]
        np.testing.assert_allclose(view.obs[view.alive].ravel(), np.ravel(expected), atol=1e-6)
        assert all(spec.observation_space.contains(obs) for obs in view.obs[0])
        event_counts.update(name for instance in events for agent_events in instance for name in agent_events)
    assert all(event_counts[name] > 20 for name in spec.features if name != "blunders" or env.niche), event_counts


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("farmworld", 2.15),
        ("farmworld/niche", 1.55),
        ("farmworld/far-corner", 5.61),
        ("farmworld/wall-barrier", 3.50),
        ("farmworld/speed", 1.56),
        ("farmworld/patience", 2.31),
        ("farmworld/poison-chickens", 2.49),
    ],
)
def test_random_policy_return_matches_the_authors_simulator(name, expected):
    env = make_preset(name)
    rng = np.random.default_rng(0)
    spec = env.spec
    step = make_batched_step(env, observe=False)
    num_envs = 4000 // spec.agents
    state = sample_initial_states(env, num_envs)
    totals = np.zeros((num_envs, spec.agents, 3))
    for _ in range(spec.max_steps):
        actions = rng.integers(6, size=(num_envs, spec.agents))
        state, outcome, _ = step(state, actions, rng.random((num_envs, spec.noise), np.float32))
        hits = outcome.features[
            ..., [spec.features.index(f"{target_kind}_hits") for target_kind in ("chicken", "tower")]
        ]
        totals += np.concatenate([outcome.reward[..., None], hits], axis=-1)
        if not outcome.reward.any():
            break
    returns = totals[..., 0].mean(axis=1)
    # The references are accurate to 0.02.
    assert returns.mean() == pytest.approx(expected, abs=0.02 + 2 * returns.std() / num_envs**0.5)

    if env.niche:
        hits = totals[..., 1:][totals[..., 1:].any(axis=-1)]
        fractions = hits / hits.sum(axis=1, keepdims=True)
        entropy = -(fractions * np.log2(np.maximum(fractions, 1e-9))).sum(axis=1)
        assert 1 - entropy.mean() == pytest.approx(0.86, abs=0.02)


def test_start_states_are_uniform_over_the_free_cells():
    env = make_preset("farmworld", map="T..#.....\n.#.......\n.....#..T", agents={"count": 3}, chickens={"count": 5})
    state = sample_initial_states(env, 6000)
    assert all(len(set(cells)) == 10 for cells in state.cell.tolist())
    assert (get_coordinates(env, state)[:, 8:] == [[0, 0], [2, 8]]).all()
    free = {(r, c) for r, row in enumerate(env.map.split()) for c, symbol in enumerate(row) if symbol == "."}
    for slot in (0, 7):
        visits = Counter(map(tuple, get_coordinates(env, state)[:, slot].tolist()))
        assert set(visits) == free
        np.testing.assert_allclose(list(visits.values()), 6000 / len(free), rtol=0.25)
    assert not state.facing[:, :3].any()
    np.testing.assert_allclose(np.bincount(state.facing[:, 3:8].ravel()), 7500, rtol=0.05)


def test_step_preserves_state_shapes_and_dtypes():
    """`lax.scan` requires this, including when a kind of unit is absent."""
    for env in (make_preset("farmworld/competitive"), make_preset("farmworld", map="A.")):
        state = jax.eval_shape(lambda env=env: env.reset(jax.random.key(0), {}))
        inputs = np.zeros(env.spec.agents, np.int32), np.zeros(env.spec.noise, np.float32), {}
        assert jax.eval_shape(env.step, state, *inputs)[0] == state
