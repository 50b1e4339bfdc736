import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces

from manyways import Finite, Range, Sphere, Table
from manyways.core.action_layout import ActionLayout
from manyways.core.method import Lens, Setup, TrainingStatistics
from manyways.core.transition import Transition
from manyways.methods.adap import Adap
from manyways.methods.adap_with_floor import AdapWithFloor
from manyways.methods.diayn import Diayn, DiaynStar
from manyways.methods.domino import Domino
from manyways.methods.duplex import Duplex
from manyways.methods.feature_diversity_reward import LatentFeatureRegression
from manyways.methods.smerl import Smerl
from manyways.numerics.running_stats import RunningMeanStd
from manyways.policy.distribution import Distribution

RNG = np.random.default_rng(0)


def make_table(means):
    means = jnp.asarray(means, jnp.float32)
    return Table(means, jnp.ones(means.shape[:2]))


def make_lens(returns, random_return, latents=None, contexts=(), **setup_overrides):
    """`returns` is [latent bins, context bins]. The features have mean 0 and variance 1."""
    setup = replace(Setup(latents or Finite(len(returns)), 2, contexts, floor=0.8), **setup_overrides)
    returns = np.array(returns, float)[..., None]
    random_returns = np.full_like(returns[:1], random_return)
    feature_statistics = RunningMeanStd(1, jnp.zeros(2), jnp.ones(2))
    statistics = TrainingStatistics(make_table(returns), make_table(random_returns), feature_statistics)
    return Lens(setup, statistics, {}, None, None, None)


def make_batch(member_indices, **overrides):
    batch_size = len(member_indices)
    fields = dict.fromkeys(Transition._fields) | {
        "latent": jnp.eye(3)[jnp.array(member_indices)],
        "context": jnp.zeros((batch_size, 0)),
        "valid": jnp.ones(batch_size, bool),
    }
    return Transition(**fields | {name: jnp.asarray(value) for name, value in overrides.items()})


FEATURE_MEANS = make_table([[[0, 0]], [[1, 0]], [[1, 3]]])
MEMBER_RETURNS = [[100], [90], [50]]


def compute_diversity_reward(method, batch):
    lens = make_lens(MEMBER_RETURNS, 0)
    state = method.init(lens.setup, 1, RNG)._replace(feature_means=FEATURE_MEANS)
    return method.rewards(state, batch, lens)["diversity"]


def test_duplex_rewards_moving_away_from_the_nearest_member():
    batch = make_batch([1, 1, 2, 2], features=[[2.0, 5], [1, 0], [1, 4], [7, 1]])
    # Member 1 is repelled from the anchor along (1, 0), and member 2 from member 1 along (0, 3).
    assert compute_diversity_reward(Duplex(), batch).tolist() == [0.5, 0, 1.5, -3]


def test_duplex_gate_is_a_sigmoid_of_quality_for_negative_returns():
    gates = Duplex().compute_gates(make_lens([[-100], [-200], [-300], [-100]], random_return=-1100))
    np.testing.assert_allclose(gates[:, 0], [0, 0.5, 1 / (1 + math.e**2), 1 / (1 + math.e**-2)], atol=1e-5)


def test_duplex_gate_is_separate_for_each_context_bin():
    lens = make_lens([[1000, 10], [1000, 2]], 0, contexts=(Range(0, 1),))
    high_quality_gate, low_quality_gate = Duplex().compute_gates(lens)[1]
    assert high_quality_gate > 0.8
    assert low_quality_gate < 0.001


def test_duplex_gate_is_closed_until_the_anchor_beats_the_random_policy():
    assert Duplex().compute_gates(make_lens([[5], [5]], random_return=6))[1, 0] < 0.001


def test_van_der_waals_reward_attracts_beyond_its_distance():
    batch = make_batch([1, 2], features=[[2.0, 0], [1, 4]])
    rewards = compute_diversity_reward(Domino(attraction=0.5, distance=2), batch)
    np.testing.assert_allclose(rewards, [0.5 * (1 - 1 / 8) * 0.5, 0.5 * (1 - 27 / 8) * 1.5], atol=1e-6)


def test_domino_raises_the_task_weight_of_low_quality_members():
    method = Domino(multiplier_rate=0.1)
    lens = make_lens([[100], [99], [50]], 0)
    batch = make_batch([0, 1, 2])
    state = method.fit(method.init(lens.setup, 1, RNG), batch, lens, None)
    task_weights = method.weights(state, batch, lens)["task"]
    assert task_weights[0] == 1
    assert task_weights[1] < 0.5 < task_weights[2]


def test_diayn_score_is_the_log_likelihood_ratio_to_a_uniform_prior():
    logits = jnp.log(jnp.array([[0.5, 0.25, 0.25]]))
    assert Diayn().compute_score(logits, jnp.eye(3)[:1])[0] == pytest.approx(math.log(1.5))


def test_diayn_star_score_is_the_negative_mean_squared_error():
    assert DiaynStar().compute_score(jnp.zeros((1, 3)), jnp.eye(3)[:1])[0] == pytest.approx(-1 / 3)


def test_diayn_star_bonus_has_mean_zero():
    assert DiaynStar().compute_bonus(jnp.array([-1.0, -3]), make_batch([0, 1]), None).tolist() == [1, -1]


def test_smerl_rewards_only_non_anchor_episodes_that_meet_the_threshold():
    batch = make_batch([0, 1, 1, 1, 2], final_return=[100, 85, 75, np.nan, np.nan])
    assert Smerl().compute_bonus(jnp.ones(5), batch, make_lens(MEMBER_RETURNS, 0)).tolist() == [0, 1, 0, 1, 0]


@pytest.mark.parametrize("method_class", [Adap, AdapWithFloor])
def test_adap_penalty_without_a_floor_is_alpha_times_the_mean_similarity(method_class):
    actions = ActionLayout.from_space(spaces.Box(-1, 1, (3,)), "action")

    def compute_distribution(batch, latent):
        mean = jnp.broadcast_to(latent, (3, batch.valid.shape[1], 3))
        return Distribution.build(actions, mean[..., :0], None, mean, jnp.zeros_like(mean), False)

    method = method_class(alpha=0.5, smoothing=0)
    lens = make_lens(MEMBER_RETURNS, 0, floor=0)._replace(distribution=compute_distribution)
    penalty = method.penalty(method.init(lens.setup, 1, RNG), make_batch([0, 1]), lens, jax.random.key(0))
    # Unit Gaussians centered on two different one-hot vectors have a KL divergence of 1.
    assert penalty == pytest.approx(0.5 / math.e, rel=1e-5)


def compute_alpha_ratios(returns, iterations=1):
    """Return each latent bin's alpha after `iterations` controller steps, relative to its initial value."""
    method = AdapWithFloor(spread=0)
    lens = make_lens(returns, 0, Sphere(1, 0.1))
    state = method.init(lens.setup, 1, RNG)
    steps = make_batch([0] * 64, terminated=[True] * 64, truncated=[False] * 64)
    for _ in range(iterations):
        state = method.observe(state, steps, lens, None)
    return state.alpha / method.alpha


def test_controller_adjusts_each_latent_bin_by_its_own_quality():
    _, high_quality_ratio, low_quality_ratio = compute_alpha_ratios([[100], [100], [40]])
    assert low_quality_ratio < 1 < high_quality_ratio


def test_controller_lowers_alpha_when_the_anchor_lags():
    assert compute_alpha_ratios([[100], [120], [120]], 20).max() < 1
    assert compute_alpha_ratios([[100], [100], [100]], 20).min() > 1


@pytest.fixture(scope="module")
def fitted_regression():
    """Two-step episodes that span two rollouts. Both features equal the latent, the second with noise of std 2."""
    lens = make_lens([[1]] * 3, 0, Sphere(1, 0.1), num_agent_slots=4)
    latent = np.array([[1.0], [1], [-1], [-1]])
    episode_means = latent + np.array([[0, 2], [0, -2], [0, 2], [0, -2]])
    regression = LatentFeatureRegression.initialize(lens.setup)
    for episode_step, offset in enumerate((3, -3)):
        steps = make_batch(
            [0] * 4,
            latent=latent,
            features=episode_means + offset,
            episode_step=[episode_step] * 4,
            terminated=[episode_step == 1] * 4,
            truncated=[False] * 4,
        )
        regression = regression.update(steps, lens)
    return regression, steps, lens


def test_regression_fits_episode_means_across_rollouts(fitted_regression):
    regression, _, _ = fitted_regression
    np.testing.assert_allclose(regression.coefficients, [[1, 1], [0, 0]], atol=0.01)


def test_regression_directions_favor_the_low_noise_feature(fitted_regression):
    regression, _, _ = fitted_regression
    # With residual stds of about 0.06 and 2, the directions are about 1 / 0.06 and 0.06 / 2^2.
    np.testing.assert_allclose(regression.directions, [[16.7, 0.015]], rtol=0.05)


def test_feature_reward_is_the_residual_along_the_latent_direction(fitted_regression):
    regression, steps, lens = fitted_regression
    batch = steps._replace(features=np.array([[1.0, 1], [2, 1], [-2, -1], [0, -1]]))
    reward = regression.compute_reward(batch, lens)
    np.testing.assert_allclose(reward / regression.directions[0, 0], [0, 1, 1, -1], atol=0.01)
