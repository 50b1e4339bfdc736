import jax.numpy as jnp
import numpy as np
import pytest
from probes import LATENTS

from manyways.core.method import Method, Setup
from manyways.learners.base import TrainingProgress
from manyways.learners.ppo import PPO, PPOSettings, compute_clipped_objective
from manyways.learners.sac import SAC, SACSettings

SETUP = Setup(LATENTS, features=1, contexts=(), floor=0.0)


def test_the_clipped_objective_takes_the_pessimistic_bound():
    log_ratio = jnp.log(jnp.array([1.5, 1.5, 0.5, 0.5]))
    objective = compute_clipped_objective(log_ratio, jnp.array([1.0, -1, 1, -1]), clip=0.2)
    np.testing.assert_allclose(objective, [1.2, -1.5, 0.5, -0.8], atol=1e-6)


@pytest.mark.parametrize(
    ("anneal", "iteration", "fraction", "expected"),
    [(True, 0, 0.0, 0), (True, 1, 0.25, 1.5), (True, 9, 1.0, 0), (False, 0, 0.0, 0), (False, 9, 0.9, 2)],
)
def test_the_ppo_learning_rate_is_zero_at_first_and_then_anneals_linearly(anneal, iteration, fraction, expected):
    learner = PPO(PPOSettings(learning_rate=2, anneal=anneal), Method(), SETUP)
    assert learner.get_learning_rate(TrainingProgress(iteration, fraction)) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("anneal", "fraction", "expected"),
    [(True, 0.0, 2), (True, 0.7, 2), (True, 0.85, 1), (True, 1.0, 0), (False, 0.9, 2)],
)
def test_the_sac_learning_rate_anneals_over_the_last_30_percent(anneal, fraction, expected):
    learner = SAC(SACSettings(learning_rate=2, anneal=anneal), Method(), SETUP)
    assert learner.get_learning_rate(TrainingProgress(9, fraction)) == pytest.approx(expected)
