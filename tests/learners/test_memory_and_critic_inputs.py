"""One short PPO run with a recurrent actor, a critic-only key and a randomized context."""

from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from probes import SMALL_PPO, train_iterations

from manyways import Env, Family, InputError, Outcome, Range, Spec, View
from manyways.builders.run_spec import build_run_spec
from manyways.core.config_base import Settings
from manyways.training.checkpoint import restore_checkpoint, save_checkpoint
from manyways.training.trainer import Trainer

SETTINGS = SMALL_PPO | {
    "method": "plain",
    "quality": 0,
    "network.recurrent": True,
    "critic_only_keys": "bonus",
    "randomize": {"shift": (-1, 1)},
}


class CueAndBonusEnv(Settings, Env):
    """The first of three steps shows a cue of -1 or 1. The last reward is cue * action + bonus + shift."""

    @cached_property
    def spec(self):
        box = spaces.Box(-1, 1, (1,))
        return Spec(spaces.Dict(bonus=box, cue=box), box, max_steps=3, contexts={"shift": Range(0, 0)})

    def reset(self, key, context):
        return jnp.sign(jax.random.uniform(key, (2, 1, 1)) - 0.5), jnp.int32(0)

    def view(self, state):
        (bonus, cue), step_count = state
        return View({"bonus": bonus, "cue": cue * (step_count == 0)}, jnp.ones(1, bool))

    def step(self, state, action, noise, context):
        (bonus, cue), step_count = state
        is_last_step = (step_count == 2)[None]
        reward = is_last_step * (cue[0] * action[0] + bonus[0] + context["shift"])
        return (state[0], step_count + 1), Outcome(reward, is_last_step, jnp.zeros((1, 0)))


@pytest.fixture(scope="module")
def trainer():
    return train_iterations(CueAndBonusEnv, 40, SETTINGS)


@pytest.fixture(scope="module")
def rollout(trainer):
    return trainer.collector.collect(trainer.rollout_state, trainer.learner_state.policy, np.uint32(0))[1]


@pytest.fixture(scope="module")
def family(trainer, tmp_path_factory):
    path = tmp_path_factory.mktemp("family") / "family.safetensors"
    return Family.load(Family(trainer.policy, trainer.run_spec.config.as_dict()).save(path))


def get_last_action(family, cue, *, resets_memory):
    agent = family.agent(family.sample(1, 0)[0])
    for value in (cue, 0, 0):
        if resets_memory:
            agent.reset()
        action = agent.act({"cue": np.float32([value])}, deterministic=True)
    return action[0]


@pytest.mark.parametrize(("resets_memory", "expected_score"), [(False, 1), (True, 0)])
def test_loaded_agent_recalls_the_cue_only_with_its_memory(family, resets_memory, expected_score):
    score = np.mean([cue * get_last_action(family, cue, resets_memory=resets_memory) for cue in (-1, 1)])
    assert score == pytest.approx(expected_score, abs=0.1)


def test_unrolled_sequences_give_the_log_probabilities_of_the_rollout(trainer, rollout):
    @jax.jit
    def compute_log_prob(policy, rollout):
        return policy.compute_sequence_distribution(rollout).log_prob(rollout.flatten().action)

    assert (rollout.episode_step[0] > 0).all()  # the sequences start inside an episode
    np.testing.assert_allclose(compute_log_prob(trainer.policy, rollout), np.ravel(rollout.log_prob), atol=1e-4)


def test_critic_predicts_the_reward_of_the_inputs_that_only_it_observes(trainer, rollout):
    batch = jax.device_get(rollout).flatten()
    values = jax.jit(trainer.learner.predict_values)(trainer.learner_state, batch, batch.latent)
    inputs = np.stack([batch.obs[:, 0], batch.critic_context[:, 0], np.ones(len(values))], 1)
    slopes, *_ = np.linalg.lstsq(inputs, np.ravel(values))
    np.testing.assert_allclose(slopes[:2], 1, atol=0.1)


def test_checkpoint_restores_the_memory_of_running_episodes(trainer, tmp_path):
    save_checkpoint(trainer, tmp_path / "checkpoint")
    resumed = Trainer(trainer.run_spec)
    restore_checkpoint(resumed, tmp_path / "checkpoint")
    expected = trainer.rollout_state.slots.policy_state.hidden
    assert np.any(expected)
    np.testing.assert_array_equal(resumed.rollout_state.slots.policy_state.hidden, expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"learner": "sac", "network": {"recurrent": True}}, "network.recurrent=true requires learner=ppo"),
        ({"critic_only_keys": ["bonsu"]}, "critic_only_keys.*bonsu"),
        ({"critic_only_keys": ["bonus", "cue"]}, "removes every key"),
        ({"critic_observes_randomized": True}, "critic_observes_randomized has no effect"),
    ],
)
def test_unsupported_settings_are_rejected_by_name(overrides, message):
    with pytest.raises(InputError, match=message):
        build_run_spec(CueAndBonusEnv, overrides)
