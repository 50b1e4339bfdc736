import numpy as np
import pytest
from probes import SMALL_PPO, SMALL_SAC, TargetEnv, TwoOptimaBandit

import manyways


def train_arm_probabilities(method, steps=40_000, env=None, **settings):
    """Train on the bandit, and return each arm's probability for 100 latents."""
    settings = SMALL_PPO | {"ppo.learning_rate": 0.003} | settings
    family = manyways.train(
        env or TwoOptimaBandit(), method=method, steps=steps, quality=0, settings=settings, progress=False
    )
    latents = family.sample(100, seed=0)
    distribution = family.policy.compute_stacked_distribution(np.zeros((100, 1)), latents, np.zeros((100, 0)), None)
    return np.exp(distribution.log_probs[:, 0])


def covers_both_optima(probabilities):
    return min((probabilities[:, 0] > 0.9).mean(), (probabilities[:, 2] > 0.9).mean()) > 0.2


@pytest.mark.parametrize(("method", "expect_both_optima"), [("adap", True), ("plain", False)])
def test_adap_covers_two_equal_optima_and_plain_does_not(method, expect_both_optima):
    probabilities = train_arm_probabilities(method, **({"adap.alpha": 0.5} if method == "adap" else {}))
    assert probabilities[:, 1].mean() < 0.03
    assert covers_both_optima(probabilities) == expect_both_optima


def test_training_is_invariant_to_reward_scale():
    small_scale, large_scale = (
        train_arm_probabilities("adap", 3000, TwoOptimaBandit(reward_scale=scale), **{"adap.alpha": 0.5})
        for scale in (2**-10, 2**10)
    )
    np.testing.assert_allclose(small_scale, large_scale, atol=1e-3)
    assert small_scale[:, 1].mean() < 0.25


@pytest.mark.parametrize("method", ["duplex", "domino", "diayn", "diayn-star", "smerl", "plain"])
def test_on_ppo_every_method_but_plain_varies_the_free_axis(method):
    settings = SMALL_PPO | {"members": 0 if method == "diayn-star" else 3, "ppo.learning_rate": 0.003}
    if method in ("diayn", "diayn-star", "smerl"):
        settings[f"{method}.coefficient"] = 0.5
    arguments = {"steps": 60_000, "quality": 0.6, "features": ["free"], "settings": settings, "progress": False}
    family = manyways.train(TargetEnv(), method=method, **arguments)
    actions = np.array([family.act([2.0, 7], latent, deterministic=True) for latent in family.sample(12, 0)])
    assert actions[:, 0].mean() == pytest.approx(2, abs=0.3)
    assert (np.ptp(actions[:, 1]) > 0.7) == (method != "plain")


@pytest.mark.parametrize(("spread", "expect_diversity"), [(3, True), (0, False)])
def test_with_a_floor_adap_rewards_differing_features(spread, expect_diversity):
    # This much smoothing flattens the paper's penalty, which isolates the feature diversity reward.
    settings = SMALL_PPO | {"ppo.learning_rate": 0.003, "adap": {"spread": spread, "smoothing": 100}}
    family = manyways.train(TargetEnv(), steps=40_000, quality=0.6, settings=settings, progress=False)
    actions = np.array([family.act([2.0, 7], latent, deterministic=True) for latent in family.sample(12, 0)])
    assert actions[:, 0].mean() == pytest.approx(2, abs=0.3)
    assert (np.ptp(actions[:, 1]) > 0.7) == expect_diversity


@pytest.mark.parametrize(("method", "expect_diversity"), [("duplex", True), ("plain", False)])
def test_duplex_on_sac_varies_the_free_axis_and_meets_the_floor(method, expect_diversity):
    family = manyways.train(
        TargetEnv(), method=method, steps=10_000, settings=SMALL_SAC | {"members": 2}, progress=False
    )
    anchor_action, member_action = (family.act([2.0, 7], latent, deterministic=True) for latent in np.eye(2))
    assert abs(anchor_action[0] - 2) < 0.3
    assert abs(member_action[0] - 2) < 0.3
    assert (abs(anchor_action[1] - member_action[1]) > 1) == expect_diversity
