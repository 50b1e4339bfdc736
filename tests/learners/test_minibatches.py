import jax
import jax.numpy as jnp
import numpy as np
import pytest

from manyways.learners.minibatches import Sequences, find_valid_indices, fold_minibatches
from manyways.numerics.seeding import make_prng_key


@pytest.mark.parametrize(("valid_fraction", "expected_steps"), [(1.0, 15), (0.35, 6), (0.0, 3)])
def test_each_epoch_visits_every_valid_transition_once(valid_fraction, expected_steps):
    valid = np.random.default_rng(0).permutation(103) < valid_fraction * 103

    def count_visits(carry, indices, is_valid, key):
        visits, num_steps = carry
        return visits.at[indices].add(is_valid.astype(int)), num_steps + 1

    valid_indices = find_valid_indices(jnp.asarray(valid))
    key = make_prng_key(np.uint32(0))
    visits, num_steps = fold_minibatches(
        count_visits, (jnp.zeros(103, int), 0), valid_indices, key, num_epochs=3, max_minibatches=5
    )
    np.testing.assert_array_equal(visits, 3 * valid)
    assert num_steps == expected_steps


@pytest.mark.parametrize(
    ("rollout_shape", "expected_shape"), [((20, 8), (20, 8)), ((7, 2), (4, 4)), ((300, 4), (100, 12))]
)
def test_sequences_hold_each_valid_step_once_in_the_order_of_its_slot(rollout_shape, expected_shape):
    valid = np.random.default_rng(0).random(rollout_shape) < 0.8
    indices, is_valid = jax.device_get(jax.jit(Sequences.split_rollout, static_argnums=1)(valid, 4))
    assert indices.shape == expected_shape
    assert valid.ravel()[indices].all()
    assert sorted(indices[is_valid]) == list(np.flatnonzero(valid))
    assert (np.diff(indices, axis=0)[is_valid[1:] & is_valid[:-1]] == rollout_shape[1]).all()
