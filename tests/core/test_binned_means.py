import jax.numpy as jnp
import numpy as np
import pytest

from manyways.core.binned_means import Table, compute_context_bin_weights
from manyways.core.env import Range


def test_table_has_separate_means_for_each_latent_and_context_bin():
    context_weights = compute_context_bin_weights(jnp.array([[0.0], [1], [0], [1]]), (Range(0, 1, is_integer=True),))
    latent_weights = jnp.eye(2)[jnp.array([0, 0, 1, 1])]
    values = jnp.array([[10.0], [20], [30], [np.nan]])
    valid = jnp.array([True, True, True, False])
    table = Table.empty(2, 1, 1).update(values, latent_weights, context_weights, valid, memory=5)
    np.testing.assert_allclose(table.means[0, :, 0], [10, 20], atol=0.1)
    assert table.means[1, 0, 0] == pytest.approx(30)
    assert table.fill_fraction[1, 1] < 0.01 < table.fill_fraction[1, 0]
