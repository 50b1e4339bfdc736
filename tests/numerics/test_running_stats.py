import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from manyways.numerics.arrays import masked_mean
from manyways.numerics.running_stats import RunningMeanStd


def test_masked_mean_ignores_invalid_entries():
    assert masked_mean(jnp.array([[1.0], [np.nan], [3]]), jnp.array([True, False, True])).tolist() == [2]


def test_masked_mean_is_zero_without_valid_entries():
    assert masked_mean(jnp.ones(2), jnp.zeros(2, bool)) == 0


@given(st.integers(0, 1000))
def test_incremental_moments_match_numpy_on_the_valid_entries(seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(1000, 3, (3, 20, 2)).astype(np.float32)
    valid = rng.random((3, 20)) < 0.7
    statistics = RunningMeanStd.initialize(2)
    for batch_values, batch_valid in zip(values, valid, strict=True):
        statistics = statistics.update(jnp.asarray(batch_values), jnp.asarray(batch_valid))
    np.testing.assert_allclose(statistics.mean, values[valid].mean(0), rtol=1e-5)
    np.testing.assert_allclose(statistics.variance, values[valid].var(0), rtol=1e-3)


def test_a_constant_column_standardizes_to_about_zero():
    values = jnp.full((1000, 1), 1000.1)
    statistics = RunningMeanStd.initialize(1).update(values, jnp.ones(1000, bool))
    assert abs(statistics.standardize(values)).max() < 0.1


@pytest.mark.parametrize("outlier", [1e6, -3e38])
def test_clipped_outlier_barely_changes_the_first_update(outlier):
    values = np.random.default_rng(0).normal(size=(4096, 1)).astype(np.float32)
    values[100] = outlier
    valid = np.ones(4096, bool)
    stats = RunningMeanStd.initialize(1)
    assert stats.update(stats.clip_outliers(values, valid), valid).std[0] == pytest.approx(1, abs=0.2)


def test_clipping_leaves_skewed_sparse_and_constant_columns_unchanged():
    rng = np.random.default_rng(0)
    columns = [rng.exponential(1e4, 4096), 50.0 * (rng.random(4096) < 0.01), np.full(4096, 1e9), np.arange(4096) == 7]
    values = np.stack(columns, 1).astype(np.float32)
    valid = np.arange(4096) % 4 == 3  # as when one agent of four is alive
    np.testing.assert_array_equal(RunningMeanStd.initialize(4).clip_outliers(values, valid), values)


def clip_spikes(values, valid=None):
    valid = np.ones(len(values), bool) if valid is None else valid
    return np.asarray(RunningMeanStd.initialize(values.shape[1]).clip_spikes(values, valid))


@pytest.mark.parametrize("magnitude", [1e6, -3e38])
def test_spike_becomes_the_nearer_end_of_the_usual_range(magnitude):
    values = np.tile(np.float32([[-1], [0], [1]]), (32, 1))
    values[[5, 13]] = magnitude  # consecutive steps of one instance among eight
    expected = values.copy()
    expected[[5, 13]] = np.sign(magnitude)
    np.testing.assert_array_equal(clip_spikes(values), expected)


def test_sparse_skewed_and_recurring_values_are_not_spikes():
    values = np.random.default_rng(0).lognormal(0, 1, (96, 3)).astype(np.float32)
    values[:, 0] = 0
    values[7, 0] = 500  # a final score
    values[[3, 20], 1] = 1e6  # two instances
    np.testing.assert_array_equal(clip_spikes(values), values)


def test_no_value_is_a_spike_when_one_instance_is_valid():
    values = np.arange(96, dtype=np.float32)[:, None]
    np.testing.assert_array_equal(clip_spikes(values, np.arange(96) % 8 == 0), values)
