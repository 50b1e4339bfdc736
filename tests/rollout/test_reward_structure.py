from contextlib import closing

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_tag_v4
from probes import SMALL_PPO, collect_rollouts

from manyways.builders.run_spec import build_run_spec
from manyways.core.config_base import unflatten_keys
from manyways.core.env import Env, Outcome, Spec, View
from manyways.training.trainer import Trainer


class SharedRewardEnv(Env):
    """Each of three agents receives the sum of all actions."""

    spec = Spec(spaces.Box(0, 1, (1,)), spaces.Discrete(2), agents=3, max_steps=2)

    def reset(self, key, context):
        return jnp.zeros((3, 1))

    def view(self, state):
        return View(state, jnp.ones(3, bool))

    def step(self, state, action, noise, context):
        return state, Outcome(self.compute_reward(action), jnp.zeros(3, bool), jnp.zeros((3, 0)))

    def compute_reward(self, action):
        return jnp.full(3, action.sum(), float)


class IndividualRewardEnv(SharedRewardEnv):
    def compute_reward(self, action):
        return action.astype(float)


class EqualConstantRewardEnv(SharedRewardEnv):
    """Equal rewards that never change are no evidence of a shared reward."""

    def compute_reward(self, action):
        return jnp.full(3, 0.1)


class SparseSharedRewardEnv(SharedRewardEnv):
    """All agents are rewarded in one step of 500."""

    spec = Spec(spaces.Box(0, 1, (1,)), spaces.Discrete(2), agents=3, max_steps=25, noise=3)

    def step(self, state, action, noise, context):
        return state, Outcome(self.compute_reward(noise), jnp.zeros(3, bool), jnp.zeros((3, 0)))

    def compute_reward(self, noise):
        return jnp.full(3, noise[0] < 0.002, float)


class SparseIndividualRewardEnv(SparseSharedRewardEnv):
    def compute_reward(self, noise):
        return (noise < 0.002).astype(float)


class StaggeredDeathEnv(Env):
    """Agent i of a team terminates on step i + 1."""

    spec = Spec(spaces.Box(0, 1, (1,)), spaces.Discrete(2), agents=3, max_steps=9, rewards="shared")

    def reset(self, key, context):
        return jnp.int32(0)

    def view(self, step_count):
        return View(jnp.zeros((3, 1)), jnp.arange(3) >= step_count)

    def step(self, step_count, action, noise, context):
        return step_count + 1, Outcome(jnp.ones(3), jnp.arange(3) == step_count, jnp.zeros((3, 0)))


def test_teammates_that_terminate_on_different_steps_share_each_new_latent():
    steps = collect_rollouts(build_run_spec(StaggeredDeathEnv(), {}).task)
    latents = steps.latent.reshape(8, 3, 3, -1)  # time, envs, agents
    assert not np.ptp(latents[3:], axis=2).any()
    assert np.flatnonzero((latents[1:] != latents[:-1]).any((1, 2, 3))).tolist() == [2, 5]


@pytest.mark.parametrize(("rewards", "expect_one_latent"), [("shared", True), ("individual", False)])
def test_agents_train_on_one_latent_only_with_a_shared_reward(rewards, expect_one_latent):
    run_spec = build_run_spec(SharedRewardEnv(), unflatten_keys(SMALL_PPO | {"rewards": rewards}))
    with closing(Trainer(run_spec)) as trainer:
        _, steps = trainer.collector.collect(trainer.rollout_state, trainer.policy, np.uint32(0))
    latents = np.reshape(steps.latent, (20, 16, 3, -1))
    for episode_latents in (latents[:2], latents[2:]):  # the first episodes, and those after an automatic reset
        assert (np.ptp(episode_latents, 2) == 0).all() == expect_one_latent
        assert np.ptp(episode_latents, 1).all()


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        (SharedRewardEnv(), "shared"),
        (IndividualRewardEnv(), "individual"),
        (SparseSharedRewardEnv(), "shared"),
        (SparseIndividualRewardEnv(), "individual"),
    ],
)
def test_reward_structure_is_detected_and_stored(env, expected):
    run_spec = build_run_spec(env, unflatten_keys(SMALL_PPO))
    assert run_spec.task.spec.rewards == run_spec.config.rewards == expected


def test_constant_rewards_give_a_warning_that_names_the_setting():
    with pytest.warns(UserWarning, match="Assuming rewards=individual; set rewards=shared"):
        assert build_run_spec(EqualConstantRewardEnv(), {}).config.rewards == "individual"


def test_predators_of_simple_tag_share_their_reward():
    run_spec = build_run_spec(simple_tag_v4.parallel_env, {"agents": "adversary_*", "others": "random"})
    assert run_spec.config.rewards == "shared"
