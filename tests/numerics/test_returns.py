import jax.numpy as jnp
import numpy as np
import pytest

from manyways.numerics.returns import backfill_episode_returns, compute_gae, compute_quality


def test_gae_bootstraps_at_truncation_and_not_at_termination():
    value = jnp.array([1.0, 2, 3, 4])
    next_value = jnp.array([2.0, 10, 100, 6])
    terminated = jnp.array([0, 0, 1, 0], bool)
    ended = jnp.array([0, 1, 1, 0], bool)
    # deltas: 1 + 1 - 1, 1 + 5 - 2, 1 - 3, 1 + 3 - 4
    advantages = compute_gae(jnp.ones(4), value, next_value, terminated, ended, gamma=0.5, gae_lambda=0.5)
    assert advantages.tolist() == [1 + 0.25 * 4, 4, -2, 0]


def test_episode_returns_are_backfilled_to_the_start_of_each_episode():
    returns = backfill_episode_returns(jnp.array([1.0, 3, 5, 2]), jnp.array([0, 1, 1, 0], bool))
    np.testing.assert_array_equal(returns, [3, 3, 5, np.nan])


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (7, 5)])
def test_quality_is_invariant_to_scaling_and_shifting_returns(scale, shift):
    returns = [value * scale + shift for value in (-300, -1200, -200)]
    assert compute_quality(*returns) == pytest.approx(0.9)
