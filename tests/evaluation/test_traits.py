import numpy as np
import pytest

from manyways.evaluation.evaluator import Episodes
from manyways.evaluation.separation import FeatureResolution, compute_feature_resolution
from manyways.evaluation.traits import describe_traits

RESOLUTION = FeatureResolution(np.array([0.01, 0.1]), is_magnitude=np.array([True, False]))


@pytest.mark.parametrize(
    ("means", "anchor_means", "expected"),
    [
        ([0.19, 0], [0.054, 0], "slip 0.19, 3.5x the anchor"),
        ([0.05, -0.3], [0.05, 0.2], "side -0.30, 0.50 below the anchor"),
        ([1.2, 0], [1, 0], "slip 1.20, 0.20 above the anchor"),
        ([0.5, 0], [0.002, 0], "slip 0.50, 0.50 above the anchor"),
        ([0.2, 2], [0.1, 0], "side 2.00, 2.00 above the anchor; slip 0.20, 2x the anchor"),
        ([0.055, 0.05], [0.05, 0], "close to the anchor"),
    ],
)
def test_traits_compare_with_the_anchor_in_the_units_of_the_feature(means, anchor_means, expected):
    features, baseline = np.tile(means, (8, 1)), np.tile(anchor_means, (8, 1))
    assert describe_traits(features, baseline, ["slip", "side"], RESOLUTION, is_anchor=True) == expected


def make_episodes(mean, step_std):
    features = np.full((4, 1), float(mean))
    return Episodes(np.ones(4), np.ones(4), features, features**2 + step_std**2)


def test_random_policy_sets_the_resolution_if_the_family_hardly_moves():
    resolution = compute_feature_resolution([make_episodes(-1, 0.01)], random=make_episodes(0, 0.5))
    assert resolution.min_difference == pytest.approx([0.1])


def test_resolution_of_a_rare_event_is_relative_to_its_rate():
    assert compute_feature_resolution([make_episodes(0.06, 0.24)], None).min_difference == pytest.approx([0.009])
