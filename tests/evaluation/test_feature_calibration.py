"""The feature map, fitted to synthetic episodes of a family whose true features and quality are known."""

import numpy as np
import pytest

from manyways import Ball, InputError
from manyways.evaluation.evaluator import Episodes
from manyways.evaluation.feature_calibration import Samples, fit_feature_map, round_inward
from manyways.evaluation.grouped_ridge import UNPAIRED, fit_ridge
from manyways.policy.feature_map import FeatureMap

SPACE = Ball(2)
NAMES = ["speed", "side", "constant"]
FLOOR = 0.9


def compute_true_features(latents):
    return np.stack([20 + 10 * latents[..., 0], np.sin(latents[..., 1]), np.full(latents.shape[:-1], 5)], -1)


def compute_true_quality(latents):
    """The floor lies at a radius of 0.5."""
    return 1 - 0.4 * (latents**2).sum(-1)


def fit_synthetic_map(seed=0, return_noise=3.0, random_return=-100):
    """Each initial state shifts the return by three times the slack."""
    rng = np.random.default_rng(seed)
    latents = SPACE.sample(8 * 300, rng).reshape(8, 300, 2)
    latents[0] = 0
    returns = 100 * compute_true_quality(latents) - 100 + rng.normal(0, 30, 300) + rng.normal(0, return_noise, (8, 300))
    features = compute_true_features(latents) + rng.normal(0, [1, 0.05, 1], (8, 300, 3))
    episodes = Episodes(returns, np.ones_like(returns), features, features**2)
    return fit_feature_map(
        SPACE, Samples.from_paired_episodes(latents, episodes), NAMES, features.std((0, 1)), random_return, FLOOR
    )


@pytest.fixture(scope="module")
def feature_map():
    return fit_synthetic_map()


def test_ranges_end_at_the_floor(feature_map):
    assert feature_map.ranges["speed"] == pytest.approx((15, 25), abs=0.5)
    assert feature_map.ranges["side"] == pytest.approx((-0.48, 0.48), abs=0.05)


def test_noisier_returns_give_a_narrower_range_that_still_meets_the_floor(feature_map):
    noisy_maps = [fit_synthetic_map(seed, return_noise=30) for seed in range(5)]
    extremes = np.array([noisy_map.model.find_extreme_latents()[:, :2] for noisy_map in noisy_maps])
    assert compute_true_quality(extremes).mean() > FLOOR
    assert (
        5
        < np.mean([np.ptp(noisy_map.ranges["speed"]) for noisy_map in noisy_maps])
        < np.ptp(feature_map.ranges["speed"])
    )


@pytest.mark.parametrize("targets", [{"speed": 23}, {"side": -0.3}, {"speed": 17, "side": 0.25}])
def test_found_latent_has_the_requested_features(feature_map, targets):
    features = dict(zip(NAMES, compute_true_features(feature_map.find_latent(targets)), strict=True))
    for name, target in targets.items():
        assert features[name] == pytest.approx(target, abs=0.03 * np.ptp(feature_map.ranges[name]))


def test_a_feature_that_is_left_out_stays_near_the_anchor(feature_map):
    assert abs(feature_map.find_latent({"speed": 23})[1]) < 0.1


def test_a_target_outside_the_range_is_rejected_with_the_range(feature_map):
    low, high = feature_map.ranges["speed"]
    with pytest.raises(InputError, match=f"speed=30 is outside the range {low:g} to {high:g}"):
        feature_map.find_latent({"speed": 30})


def test_targets_that_conflict_give_a_warning_and_a_latent_at_the_floor(feature_map):
    with pytest.warns(UserWarning, match="No latent meets these targets"):
        latent = feature_map.find_latent({name: feature_map.ranges[name][1] for name in ("speed", "side")})
    assert compute_true_quality(latent) == pytest.approx(FLOOR, abs=0.02)


def test_a_feature_that_did_not_move_is_reported(feature_map):
    assert feature_map.unmoved_features == ("constant",)
    with pytest.raises(InputError, match="did not move"):
        feature_map.find_latent({"constant": 6})


@pytest.mark.parametrize(
    ("targets", "message"),
    [({"sped": 20}, "Did you mean 'speed'"), ({"speed": np.nan}, "finite"), ({"speed": "20"}, "finite"), ([20], "map")],
)
def test_malformed_targets_are_rejected(feature_map, targets, message):
    with pytest.raises(InputError, match=message):
        feature_map.find_latent(targets)


def test_a_stored_map_finds_the_same_latent(feature_map):
    restored = FeatureMap.from_stored(feature_map.to_stored(), SPACE)
    np.testing.assert_array_equal(restored.find_latent({"speed": 23}), feature_map.find_latent({"speed": 23}))


def test_unpaired_episodes_improve_the_intercept_and_leave_the_slope_precise():
    """Initial states add noise of 1, and the rest is 0.05. Ten are shared by eight episodes each; 1,000 are not."""
    rng = np.random.default_rng(0)
    groups = np.concatenate([np.repeat(np.arange(10), 8), np.full(1000, UNPAIRED)])
    errors = []
    for _ in range(20):
        basis = rng.uniform(-1, 1, (len(groups), 1))
        start_effects = np.concatenate([np.repeat(rng.normal(size=10), 8), rng.normal(size=1000)])
        outputs = 5 + 2 * basis + start_effects[:, None] + rng.normal(0, 0.05, basis.shape)
        fit = fit_ridge(basis, outputs, np.ones(len(groups)), groups)
        errors.append([fit.intercept[0] - 5, fit.coefficients[0, 0] - 2])
    intercept_error, slope_error = np.sqrt(np.mean(np.square(errors), 0))
    assert intercept_error < 0.05  # the paired episodes alone give 0.32
    assert slope_error < 0.02  # the unpaired episodes alone give 0.055


@pytest.mark.parametrize("seed", range(5))
def test_failures_in_one_corner_of_the_ball_are_not_smoothed_away(seed):
    """Episodes fail with a probability of 5%, or 80% near one diagonal."""
    rng = np.random.default_rng(seed)
    space = Ball(3)
    corner = np.array([-0.7, 0, 0.7])
    latents = space.sample(300, rng)
    has_failed = rng.random(300) < np.where(latents @ corner > 0.8, 0.8, 0.05)
    samples = Samples(latents, 1.0 - has_failed, latents, np.full(300, UNPAIRED))
    model = fit_feature_map(space, samples, NAMES, np.ones(3), 0, FLOOR).model
    assert model.predict_quality_bound(corner[None])[0] < FLOOR


def test_there_is_no_map_if_the_random_policy_is_better():
    assert fit_synthetic_map(random_return=50) is None


def test_rounding_never_widens_a_range():
    assert round_inward(0.12345, 1.98765) == (0.13, 1.98)
    assert round_inward(-1234.5, 88.8) == (-1230, 80)
