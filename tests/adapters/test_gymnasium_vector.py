from contextlib import closing
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from probes import SMALL_PPO, CounterEnv, collect_rollouts

import manyways
from manyways.builders.run_spec import build_run_spec

EPISODE_LENGTHS = (2, 3, 3)


def make_vector_env(mode=AutoresetMode.NEXT_STEP):
    return SyncVectorEnv([lambda length=length: CounterEnv(length) for length in EPISODE_LENGTHS], autoreset_mode=mode)


@pytest.fixture(scope="module", params=AutoresetMode)
def mode(request):
    return request.param


@pytest.fixture(scope="module")
def steps(mode):
    return collect_rollouts(build_run_spec(make_vector_env(mode), {"features": ["depth"]}).task, num_rollouts=2)


def test_no_transition_spans_two_episodes(mode, steps):
    for env_index, length in enumerate(EPISODE_LENGTHS):
        valid = steps.valid[:, env_index]
        episode_step = np.arange(valid.sum()) % length
        assert valid.sum() >= (10 if mode is AutoresetMode.NEXT_STEP else 16)
        np.testing.assert_array_equal(steps.obs[valid, env_index, 0], episode_step)
        np.testing.assert_array_equal(steps.next_obs[valid, env_index, 0], episode_step + 1)
        np.testing.assert_array_equal(steps.terminated[valid, env_index], episode_step == length - 1)


def test_float_feature_is_not_rounded_when_another_instance_reports_an_integer(steps):
    np.testing.assert_allclose(steps.features[steps.valid][:, 0], 0.7 * (steps.obs[steps.valid][:, 0] > 0))


def test_stepping_leaves_the_instances_unwrapped():
    env = make_vector_env()
    instances = list(env.envs)
    build_run_spec(env, {"features": ["depth"]})
    assert env.envs == instances


class MixedInfoEnv(CounterEnv):
    def step(self, action):
        return *super().step(action)[:4], {"depth": 0 if self.length == 1 else 0.7, "index": 1}


# The instances' processes are forked and use no JAX.
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("vector_class", [SyncVectorEnv, AsyncVectorEnv])
def test_feature_function_receives_the_values_and_types_of_each_instance(vector_class):
    def compute_features(obs, action, info):
        return {"depth": info["depth"], "looked_up": [5, 6][info["index"]]}

    constructors = [lambda length=length: MixedInfoEnv(length) for length in (1, 2)]
    with closing(vector_class(constructors, autoreset_mode=AutoresetMode.SAME_STEP)) as env:
        envs = build_run_spec(env, {"features": compute_features}).task.env_factory.open(2)
        for _ in range(2):
            features = envs.step(np.zeros((2, 1), int), np.ones((2, 1), bool)).outcome.features
            np.testing.assert_allclose(features[:, 0], [[0, 6], [0.7, 6]])


def test_max_steps_resets_the_instances(mode):
    env = SyncVectorEnv([lambda: CounterEnv(0)] * 3, autoreset_mode=mode)
    steps = collect_rollouts(build_run_spec(env, {"max_steps": 3, "features": ["depth"]}).task)
    assert steps.obs[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0, 1]


@pytest.mark.parametrize("vectorization_mode", ["sync", "vector_entry_point"])
def test_time_limit_is_the_one_given_to_make_vec(vectorization_mode):
    env = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode, max_episode_steps=700)
    assert build_run_spec(env, {}).task.max_steps == 700


@pytest.mark.parametrize(("vectorization_mode", "max_steps"), [("sync", 600), ("vector_entry_point", 100)])
def test_max_steps_that_cannot_be_applied_is_rejected(vectorization_mode, max_steps):
    env = gymnasium.make_vec("CartPole-v1", 2, vectorization_mode)
    with pytest.raises(manyways.InputError, match=f"max_steps={max_steps}"):
        manyways.train(env, settings={"max_steps": max_steps}, progress=False)


def test_natively_vectorized_environment_learns_and_stays_open():
    env = gymnasium.make_vec("CartPole-v1", 16, "vector_entry_point")
    family = manyways.train(env, steps=20_000, settings=SMALL_PPO, progress=False)
    result = manyways.evaluate(family, episodes=4, latents=2)
    assert result.mean_return > 3 * result.random_return > 30
    assert not env.closed


def test_envs_setting_must_equal_the_size_of_the_vector_environment():
    with pytest.raises(manyways.InputError, match=r"ppo\.envs must be 3; got 8"):
        build_run_spec(make_vector_env(), {"ppo": {"envs": 8}})


class PoolEnv(gymnasium.vector.VectorEnv, gymnasium.Env):
    """EnvPool's interface: both base classes, spaces without a batch axis, and its settings in `spec.config`."""

    num_envs = 2
    observation_space = single_observation_space = gymnasium.spaces.Discrete(3)
    action_space = single_action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, batch_size=2):
        self.spec = SimpleNamespace(config=SimpleNamespace(batch_size=batch_size, max_episode_steps=27_000))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, int), {}

    def step(self, action):
        return np.ones(2, int), np.ones(2), np.zeros(2, bool), np.zeros(2, bool), {}


def test_envpool_has_its_own_time_limit():
    assert build_run_spec(PoolEnv, {}).task.max_steps == 27_000


def test_envpool_object_is_accepted_as_a_vector_environment():
    assert build_run_spec(PoolEnv(), {}).task.fixed_num_envs == 2


def test_asynchronous_envpool_is_rejected():
    with pytest.raises(manyways.InputError, match="batch_size=1 of its 2 instances"):
        build_run_spec(lambda: PoolEnv(batch_size=1), {})
