import numpy as np
import pytest

from manyways.evaluation.diversity import (
    compute_diversity_metrics,
    compute_duplex_score,
    compute_feature_scale,
    compute_nearest_distances,
    compute_traceability,
    compute_within_distance,
    remove_start_state_effect,
)
from manyways.evaluation.evaluator import Episodes

# Three members with means (0, 0), (3, 0) and (3, 4), each with two episodes at a distance of 2.
FEATURES = np.array([[[0, 1], [0, -1]], [[3, 1], [3, -1]], [[3, 5], [3, 3]]], float)


def sample_features(means, noise_std, episode_count=40):
    means = np.array(means, float)
    member_count, feature_count = means.shape
    return means[:, None] + np.random.default_rng(0).normal(0, noise_std, (member_count, episode_count, feature_count))


def test_nearest_distances_are_between_member_means():
    assert compute_nearest_distances(FEATURES).tolist() == [3, 3, 4]


def test_duplex_score_is_half_the_mean_squared_nearest_distance():
    assert compute_duplex_score(FEATURES) == pytest.approx((9 + 9 + 16) / 6)


def test_within_distance_is_between_episodes_of_one_member():
    assert compute_within_distance(FEATURES) == 2


def test_duplicate_members_halve_effective_count_and_traceability():
    diversity = compute_diversity_metrics(sample_features([[0, 0], [0, 0], [5, 0], [5, 0]], 0.1))
    assert diversity.effective_members == pytest.approx(2, abs=0.3)
    assert diversity.traceability == pytest.approx(0.5, abs=0.12)


def test_separated_members_all_count_and_are_traceable():
    diversity = compute_diversity_metrics(sample_features([[0, 0], [0, 5], [5, 0], [5, 5]], 0.1))
    assert diversity.effective_members == pytest.approx(4)
    assert diversity.traceability == 1


def test_traceability_does_not_overfit_noise_in_many_features():
    assert compute_traceability(sample_features(np.zeros((8, 100)), 1, episode_count=12)) < 0.25


def test_traceability_of_identical_episodes_is_chance_level():
    assert compute_traceability(np.ones((4, 8, 3))) == 0.25


def test_noisy_feature_does_not_mask_an_informative_feature():
    assert compute_traceability(sample_features([[0, 0], [0, 1]], [30, 0.1])) == 1


def test_feature_scale_weights_episodes_by_length_and_is_one_for_a_constant():
    def make_episode(value, length):
        features = np.full((1, 1, 2), [value, 7.0])
        return Episodes(np.zeros((1, 1)), np.full((1, 1), length), features, features**2)

    feature_scale = compute_feature_scale(make_episode(0, length=3), make_episode(4, length=1))
    np.testing.assert_allclose(feature_scale, [np.std([0, 0, 0, 4]), 1])


def test_start_state_effect_is_removed_and_independent_noise_is_preserved():
    rng = np.random.default_rng(0)
    member_means = np.arange(3.0)[:, None, None]
    start_offsets = 10 * rng.normal(size=(1, 4000, 1))
    noise = rng.normal(size=(3, 4000, 1))
    features = remove_start_state_effect(member_means + start_offsets + noise)
    np.testing.assert_allclose(np.diff(features.mean(1)[:, 0]), 1, atol=0.1)
    np.testing.assert_allclose(features.std(1), 1, atol=0.05)
