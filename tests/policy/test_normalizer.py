import jax
import numpy as np
import pytest
from gymnasium import spaces

from manyways import Sphere
from manyways.core.action_layout import ActionLayout
from manyways.core.observation_layout import ObsLayout
from manyways.core.transition import Transition
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec

BATCH_SIZE = 4096


def normalize_after_update(space, observations, normalizer):
    layouts = ObsLayout.from_space(space, "observation"), ActionLayout.from_space(spaces.Discrete(2), "action")
    policy = Policy.initialize(PolicySpec(*layouts, Sphere(), NetworkSettings(width=4, normalizer=normalizer)), None)
    fields = dict.fromkeys(Transition._fields) | {"obs": observations, "valid": np.ones(BATCH_SIZE, bool)}
    normalize = jax.jit(lambda batch: policy.update_normalizer(batch).normalize_observations(batch))
    return np.asarray(normalize(Transition(**fields)))


@pytest.mark.parametrize(("normalizer", "expected"), [("robust", [1, 1, 2]), ("plain", [1 / 64, 1 / 64, 2])])
def test_gap_between_the_two_values_of_each_grid_channel(normalizer, expected):
    cells = np.arange(BATCH_SIZE)[:, None, None, None] % 2 * np.ones((4, 4, 1), int)
    grids = (cells * np.array([[[[1, 1, 255]]]]) + np.array([[[[0, 100, 0]]]])).astype(np.uint8)
    inputs = normalize_after_update(spaces.Box(0, 255, (4, 4, 3), np.uint8), grids.reshape(BATCH_SIZE, -1), normalizer)
    assert (inputs[1] - inputs[0])[:3] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("normalizer", "expected"), [("robust", 2), ("plain", 0)])
def test_gap_between_two_observations_after_an_outlier(normalizer, expected):
    observations = np.resize(np.float32([-1, 1]), (BATCH_SIZE, 1))
    observations[100] = 1e6
    inputs = normalize_after_update(spaces.Box(-np.inf, np.inf, (1,)), observations, normalizer)
    assert inputs[1, 0] - inputs[0, 0] == pytest.approx(expected, abs=0.05)
