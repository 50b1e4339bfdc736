import jax
import numpy as np
import pytest

from manyways.policy.recurrence import RecurrentCell

LENGTH, SEQUENCE_COUNT, WIDTH = 12, 16, 4


@pytest.fixture(scope="module")
def cell():
    return RecurrentCell(3, WIDTH, np.random.default_rng(0))


def compute_expected_step(cell, inputs, hidden):
    gate_logit, candidate = np.split(np.tanh(inputs @ cell.input_layer.weight) @ cell.gate_layer.weight, 2, -1)
    gate = 1 / (1 + np.exp(-gate_logit - cell.gate_bias))
    return (1 - gate) * hidden + gate * candidate


def test_unroll_skips_invalid_steps_and_restarts_from_the_stored_state(cell):
    rng = np.random.default_rng(0)
    valid = rng.random((LENGTH, SEQUENCE_COUNT)) < 0.6
    is_episode_start = rng.random(valid.shape) < 0.2
    inputs = np.where(valid[..., None], rng.normal(size=(*valid.shape, 3)), np.nan)
    stored = np.where(valid[..., None], rng.normal(size=(*valid.shape, WIDTH)), np.nan)
    actual = np.asarray(jax.jit(RecurrentCell.unroll)(cell, inputs, stored, valid, is_episode_start))

    for sequence in range(SEQUENCE_COUNT):
        hidden = None
        for time in np.flatnonzero(valid[:, sequence]):
            if hidden is None or is_episode_start[time, sequence]:
                hidden = stored[time, sequence]
            hidden = compute_expected_step(cell, inputs[time, sequence], hidden)
            np.testing.assert_allclose(actual[time, sequence], hidden, atol=1e-5)
