import numpy as np
import pytest

from manyways.evaluation.distinct_subset import select_distinct_subset
from manyways.evaluation.separation import FeatureResolution, compute_separation, get_default_identification_episodes


def separate(means, identification_episodes=1, episode_count=600, min_difference=0.2, std=1.0):
    """`means` is [latents, features], and the noise of each feature is independent."""
    means = np.reshape(means, (len(means), 1, -1))
    feature_count = means.shape[-1]
    features = np.random.default_rng(0).normal(means, std, (len(means), episode_count, feature_count))
    resolution = FeatureResolution(np.full(feature_count, min_difference), np.zeros(feature_count, bool))
    return compute_separation(features, resolution, identification_episodes)


def select_means(means, required_indices=(), **arguments):
    return sorted(means[index] for index in select_distinct_subset(separate(means, **arguments), 6, required_indices))


def test_subset_is_the_largest_that_one_episode_identifies():
    # Four means, 3 standard deviations apart, have an accuracy of 1 - 1.5 P(x > 1.5) = 90%; five have 79%.
    assert select_means(np.linspace(0, 9, 13)) == [0, 3, 6, 9]


def test_more_identification_episodes_separate_closer_latents():
    means = np.arange(6) * 0.8
    assert len(select_means(means, identification_episodes=16)) == 6
    assert len(select_means(means, identification_episodes=1)) == 2


def test_accuracy_is_that_of_the_mean_of_the_identification_episodes():
    # Four episodes halve the standard deviation, so the error is P(x > 1) = 16%.
    assert separate([0, 1], 4, episode_count=4000).compute_accuracy([0, 1]) == pytest.approx(0.841, abs=0.015)


def test_indistinguishable_latents_give_one_member():
    assert select_means([0, 0.5, 1.8]) == [0]


def test_required_latent_is_included():
    assert select_means(np.linspace(0, 7, 15), required_indices=[7]) == [0, 3.5, 7]


def test_similar_pair_is_rejected_among_distinct_members():
    assert len(select_means([0, 1.2, 20, 40, 60, 80])) == 5


def test_repeatable_but_invisible_differences_give_one_member():
    assert len(select_means(np.arange(6) * 0.03, std=1e-4)) == 1


def test_noise_in_256_features_separates_no_latents():
    separation = separate(np.zeros((8, 256)), identification_episodes=300, episode_count=24)
    assert select_distinct_subset(separation, 6, []) == [0]


def test_six_latents_are_separated_by_a_few_of_256_features_on_few_episodes():
    separation = separate(4 * np.eye(6, 256), episode_count=24)
    assert len(select_distinct_subset(separation, 6, [])) == 6


def test_copies_of_a_feature_add_no_distance():
    features = np.random.default_rng(0).normal([[[0]], [[1]]], 1, (2, 400, 1)).repeat(50, axis=-1)
    separation = compute_separation(features, FeatureResolution(np.full(50, 0.2), np.zeros(50, bool)), 1)
    assert separation.distances[0, 1] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(("episode_length", "expected"), [(1000, 1), (200, 2), (20, 15), (1, 300)])
def test_default_identification_episodes_hold_about_300_decisions(episode_length, expected):
    assert get_default_identification_episodes(episode_length) == expected
