import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

from manyways import Ball
from manyways.core.action_layout import ActionLayout
from manyways.core.observation_layout import ObsLayout
from manyways.core.transition import Transition
from manyways.learners.latent_relabeling import RelabeledSteps
from manyways.policy.modulation import decay_modulation
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec

STEP_COUNT = 4000


def make_policy(end_logit):
    """The anchor is uniform over two actions. The positive end adds `end_logit` to the logit of action 1."""
    obs = ObsLayout.from_space(Box(-1, 1, (1,)), "observation")
    actions = ActionLayout.from_space(Discrete(2), "action")
    spec = PolicySpec(obs, actions, Ball(1), NetworkSettings(kind="modulated", width=4))
    policy = Policy.initialize(spec, np.random.default_rng(0))
    bias = np.float32([0, end_logit, 0, 0, 0, 0])
    return eqx.tree_at(lambda policy: policy.actor.network.modulation.head_bias, policy, bias)


@jax.jit
def sample_labels(policy):
    """The anchor always took action 0, with an advantage of 1. For another latent z, the advantage is z."""
    ones = jnp.ones(STEP_COUNT)
    zeros = jnp.zeros((STEP_COUNT, 1))
    fields = {"obs": zeros, "latent": zeros, "context": zeros[:, :0], "action": zeros, "valid": ones > 0}
    batch = Transition(**dict.fromkeys(Transition._fields) | fields | {"log_prob": np.log(0.5) * ones})
    steps = RelabeledSteps.build(policy, batch, ones, lambda batch: batch.latent[:, 0], 0.75, jax.random.key(0))
    return steps.sample(batch, jnp.arange(STEP_COUNT), jax.random.key(1))


def test_latents_that_act_alike_share_steps_in_the_set_proportion():
    batch, advantages = sample_labels(make_policy(0))
    is_own = (batch.latent[:, 0] == 0) & (advantages > 0.5)
    assert is_own.mean() == pytest.approx(0.25, abs=0.03)
    np.testing.assert_allclose(advantages[~is_own], batch.latent[~is_own, 0], atol=1e-5)


def test_a_latent_that_would_not_take_the_action_gets_none_of_its_steps():
    batch, _ = sample_labels(make_policy(40))
    assert (batch.latent > 0.5).sum() == 0
    assert (batch.latent < -0.5).mean() > 0.3


def test_decay_shrinks_only_the_modulation():
    actor = make_policy(40).actor
    decayed = decay_modulation(actor, 0.5, 0.2)
    assert decayed.network.modulation.head_bias[1] == pytest.approx(36)
    np.testing.assert_array_equal(decayed.network.input_layer.weight, actor.network.input_layer.weight)
