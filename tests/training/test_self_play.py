from contextlib import closing

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from probes import SMALL_PPO
from untrained_families import make_family

import manyways
from manyways import Env, Outcome, Spec, View
from manyways.builders.reward_structure import classify_rewards
from manyways.builders.run_spec import build_run_spec, load_run_spec
from manyways.core.transition import PolicyInputs, Transition
from manyways.evaluation.cross_play import measure_cross_play
from manyways.evaluation.evaluator import Evaluator
from manyways.evaluation.ratings import fit_rating
from manyways.policy.pool_policy import PoolLayout, PoolPolicy
from manyways.policy.random_policy import sample_random_action
from manyways.storage.run_directory import RunDirectory
from manyways.training.checkpoint import restore_checkpoint
from manyways.training.fused_executor import FusedExecutor
from manyways.training.self_play import SelfPlayResults, split_rollout
from manyways.training.snapshot_pool import SnapshotPool
from manyways.training.trainer import Trainer

SETTINGS = SMALL_PPO | {"ppo.anneal": False, "ppo.epochs": 1, "method": "plain", "members": 3, "offer": 0}
STEPS_PER_ITERATION = 20 * (2 * 16 - 4)  # four of the slots have frozen opponents
ITERATIONS = 40


class HigherCardEnv(Env):
    """Both players name one of three cards, and the higher one wins. Card 2 wins 2/3 of its games against random."""

    spec = Spec(spaces.Box(0, 1, (1,)), spaces.Discrete(3), agents=2, max_steps=1, rewards="zero-sum")

    def reset(self, key, context):
        return jnp.zeros((2, 1))

    def view(self, state):
        return View(state, jnp.ones(2, bool))

    def step(self, state, action, noise, context):
        return state, Outcome(jnp.sign(action - action[::-1]).astype(float), jnp.ones(2, bool), jnp.zeros((2, 0)))


def train_higher_card(iterations, **arguments):
    steps = iterations * STEPS_PER_ITERATION
    return manyways.train(HigherCardEnv(), steps=steps, settings=SETTINGS, progress=False, **arguments)


def assert_trees_close(actual, expected, atol):
    jax.tree.map(lambda one, other: np.testing.assert_allclose(one, other, atol=atol), actual, expected)


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    directory = RunDirectory(tmp_path_factory.mktemp("higher-card"))
    train_higher_card(ITERATIONS, out=directory.path)
    return directory


@pytest.fixture(scope="module")
def restored_trainer(trained_run):
    with closing(Trainer(load_run_spec(trained_run, {"env": HigherCardEnv()}))) as trainer:
        restore_checkpoint(trainer, trained_run.checkpoint)
        yield trainer


@given(st.integers(8, 300), st.integers(2, 5), st.floats(0.25, 0.9))
def test_a_layout_keeps_to_its_fraction_and_leaves_the_learner_one_seat(num_envs, num_agents, fraction):
    layout = PoolLayout.from_fraction(num_envs, num_agents, fraction)
    trained_counts = (layout.policy_index == 0).sum(1)
    assert layout.num_groups >= 2
    assert num_envs - layout.first_pool_env <= fraction * num_envs
    assert set(trained_counts[: layout.first_pool_env]) == {num_agents}
    assert set(trained_counts[layout.first_pool_env :]) == {1}


def test_the_learner_takes_both_seats_against_each_opponent():
    layout = PoolLayout.from_fraction(32, 2, 0.25)
    assert (layout.policy_index[24:] == 0).reshape(4, 2, 2).sum(1).tolist() == [[1, 1]] * 4


def test_each_frozen_slot_follows_the_opponent_of_its_group():
    learner = make_family("recurrent").policy
    snapshots = [jax.tree.map(lambda leaf, scale=scale: scale * leaf, learner) for scale in (0.5, 2)]
    layout = PoolLayout(num_envs=4, num_agents=2, num_groups=3, group_size=1)
    spec = learner.spec
    rng = np.random.default_rng(0)
    mask = np.ones((8, sum(spec.actions.choices)), bool)
    obs, latent, noise = (rng.random((8, size), np.float32) for size in (spec.obs.size, 2, learner.noise_size))
    inputs = PolicyInputs(obs, latent, np.zeros((8, 0), np.float32), mask, layout.policy_index.ravel())
    inputs = jax.device_put(inputs)
    act = jax.jit(lambda policy: policy.act(inputs, jax.device_put(policy.init_state((8,))), noise)[::2])

    actual = act(PoolPolicy(learner, jax.tree.map(lambda *leaves: np.stack(leaves), *snapshots), layout))

    expected = jax.tree.map(np.array, act(learner))
    expected[0][2] = jax.jit(lambda: sample_random_action(spec.actions, mask, noise))()[2]
    for slot, snapshot in zip((5, 6), snapshots, strict=True):
        for field, snapshot_field in zip(jax.tree.leaves(expected), jax.tree.leaves(act(snapshot)), strict=True):
            field[slot] = snapshot_field[slot]
    assert_trees_close(actual, expected, atol=1e-4)


def test_a_full_pool_keeps_the_newest_snapshot_and_spans_the_run():
    pool = SnapshotPool.initialize(np.zeros(1), 8)
    for iteration in range(16, 1601, 16):
        pool = pool.replace_entry(pool.find_free_index(iteration), np.array([iteration]), iteration)
    iterations = pool.iterations[pool.used_indices]
    assert iterations[-1] == 1600
    assert np.diff(iterations, prepend=0).max() <= 2 * 1600 / 8
    assert pool.get_policies(pool.used_indices)[:, 0].tolist() == iterations.tolist()


@pytest.mark.parametrize("is_turn_based", [False, True])
def test_games_are_counted_for_the_learner_alone(is_turn_based):
    layout = PoolLayout(num_envs=3, num_agents=2, num_groups=2, group_size=1)  # the learner has the slots 0, 1, 3 and 4
    returns = np.float32([[3, 1, 0, 2, 1, 1], [0, 0, 5, 4, 9, 0]])
    ended = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 1, 1, 0, 0]], bool)
    rollout = Transition(*[returns] * 14)._replace(terminated=ended, truncated=np.zeros_like(ended))
    if is_turn_based:  # the opponents' rows are at other times
        rollout = rollout._replace(opponent_return=returns[:, [1, 0, 3, 2, 5, 4]], earned=returns * [1, 1, 0, 1, 1, 0])
    trained_rollout, totals = jax.jit(split_rollout, static_argnums=0)(layout, rollout)
    assert trained_rollout.earned.tolist() == [[3, 1, 2, 1], [0, 0, 4, 9]]
    assert totals.tolist() == [[2, 1, 1, 4], [2, 1, 1, 6], [1, 0, 0.5, 1]]  # games, wins, score, return


@pytest.mark.parametrize(("score", "expected"), [(0.5, 100), (10 / 11, 500), (1 / 11, -300)])
def test_odds_of_ten_are_400_rating_points(score, expected):
    rating = fit_rating(np.array([100.0]), np.array([1e6]), np.array([1e6 * score]), prior_rating=0)
    assert rating == pytest.approx(expected, abs=0.1)


def test_the_rating_does_not_drift_where_equal_players_score_a_quarter():
    pool = SnapshotPool.initialize(np.zeros(1), 1).replace_entry(0, np.zeros(1), 16)
    totals = np.float32([[4000, 1000, 1000, 0]] * 3)
    assert SelfPlayResults.initialize(1).add_games(totals, pool, np.array([0])).rating == pytest.approx(0, abs=1)


def test_the_return_offset_is_what_frozen_opponents_add_to_the_mean():
    totals = np.float32([[6, 3, 3, 0], [1, 1, 1, 1], [1, 1, 1, 0.6]])
    results = SelfPlayResults.initialize(1).add_games(totals, SnapshotPool.initialize(np.zeros(1), 1), np.array([0]))
    assert results.compute_return_offset() == pytest.approx(0.2)


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (lambda first, second: (first, -first), "zero-sum"),
        (lambda first, second: (first - 0.1, 1 - first), "zero-sum"),
        (lambda first, second: (first, second), "individual"),
        (lambda first, second: (first, 0 * second), "individual"),
        (lambda first, second: (first, first), "shared"),
    ],
)
def test_rewards_with_a_constant_sum_are_zero_sum(transform, expected):
    rewards = np.stack(transform(*np.random.default_rng(0).normal(size=(2, 100))), 1)
    assert classify_rewards(rewards) == expected


@pytest.mark.parametrize(
    ("overrides", "expected"), [({}, 16), ({"rewards": "individual"}, 0), ({"ppo": {"envs": 4}}, 0)]
)
def test_only_a_zero_sum_game_with_enough_envs_gets_a_pool_by_default(overrides, expected):
    assert build_run_spec(HigherCardEnv(), overrides).config.self_play.pool == expected


@pytest.mark.parametrize(
    ("overrides", "reason"), [({"rewards": "shared"}, "share their reward"), ({"ppo": {"envs": 4}}, "at least 8")]
)
def test_a_pool_without_effect_is_refused(overrides, reason):
    with pytest.raises(manyways.InputError, match=f"self_play.pool has no effect.*{reason}"):
        build_run_spec(HigherCardEnv(), overrides | {"self_play": {"pool": 4}})


def test_the_win_rate_and_rating_rise_to_those_of_the_best_card(trained_run):
    untrained = train_higher_card(1).summary
    trained = manyways.load(trained_run.path).summary
    assert untrained["win_rate"] < 0.5
    assert trained["win_rate"] == pytest.approx(2 / 3, abs=0.07)
    assert trained["rating"] == pytest.approx(400 * np.log10(5), abs=100)  # a score of 5/6


def test_the_anchors_gain_is_measured_among_the_current_latents(restored_trainer):
    statistics = restored_trainer.learner_state.statistics
    assert restored_trainer.self_play.results.compute_return_offset() > 0.03
    # Against card 2, the anchor's return is 0 and the random policy's is -2/3.
    mean_return = np.divide(*restored_trainer.self_play.results.totals.sum(0)[[3, 0]])
    assert mean_return - statistics.random_returns.means.mean() == pytest.approx(2 / 3, abs=0.07)


def test_the_checkpoint_holds_the_pool(restored_trainer):
    assert sorted(restored_trainer.pool.iterations)[-3:] == [0, 16, 32]


def test_a_resumed_run_with_a_pool_equals_an_uninterrupted_one(trained_run, tmp_path):
    train_higher_card(20, out=tmp_path)
    resumed = manyways.resume(tmp_path, steps=ITERATIONS * STEPS_PER_ITERATION, env=HigherCardEnv(), progress=False)
    uninterrupted = manyways.load(trained_run.path)
    assert resumed.compute_digest() == uninterrupted.compute_digest()
    assert resumed.summary["rating"] == uninterrupted.summary["rating"]


def test_the_fused_executor_plays_the_same_games(restored_trainer):
    with closing(Trainer(restored_trainer.run_spec)) as trainer:
        executor = FusedExecutor([trainer])
        while trainer.counters.iteration < ITERATIONS:
            executor.run_chunk([0])
    assert_trees_close(trainer.pool, restored_trainer.pool, atol=1e-3)
    assert_trees_close(trainer.self_play.results, restored_trainer.self_play.results, atol=1)


def test_cross_play_has_the_scores_of_known_cards(restored_trainer):
    policy = jax.tree.map(np.zeros_like, restored_trainer.policy)
    policy.actor.network.head.bias[:] = 50 * np.eye(3).ravel()  # member i has its own output layer, and names card i
    evaluator = Evaluator(restored_trainer.run_spec.task, policy, max_num_envs=256)
    table = measure_cross_play(evaluator, np.eye(3, dtype=np.float32), games=600, family_rating=100)
    assert table["scores"] == [[None, 0, 0], [1, None, 0], [1, 1, None]]
    assert table["win_rates"] == pytest.approx([0, 1 / 3, 2 / 3], abs=0.05)
    assert table["ratings"] == pytest.approx(100 + 400 * np.log10([1 / 5, 1, 5]), abs=30)
