import jax
import numpy as np
import pytest
from gymnasium import spaces
from probes import CounterEnv

from manyways.builders.run_spec import build_run_spec
from manyways.policy.layers import encode_categories


def test_each_category_is_standardized_over_its_image():
    image = np.float32([5, 0, 0, 0, 200]).reshape(1, 1, 5, 1)
    planes = np.asarray(jax.jit(encode_categories)(image))[0, 0].T
    expected = np.zeros((16, 5))
    expected[0] = np.array([-0.6, 0.4, 0.4, 0.4, -0.6]) / np.sqrt(0.24 + 0.01)
    expected[5] = np.array([0.8, -0.2, -0.2, -0.2, -0.2]) / np.sqrt(0.16 + 0.01)
    expected[15] = expected[5, ::-1]
    np.testing.assert_allclose(planes, expected, atol=1e-6)


@pytest.mark.parametrize(("max_value", "expected"), [(1, False), (10, True), (255, False)])
def test_recurrent_run_detects_images_of_category_indices(max_value, expected):
    space = spaces.Box(0, max_value, (5, 5, 2), np.uint8)
    run_spec = build_run_spec(lambda: CounterEnv(observation_space=space), {"network": {"recurrent": True}})
    assert run_spec.config.network.categorical_images is expected
