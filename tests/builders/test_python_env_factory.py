import math
from contextlib import closing
from itertools import islice
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import tomli_w
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit
from probes import SMALL_PPO, CounterEnv, collect_rollouts

import manyways
from manyways import InputError
from manyways.adapters.random_episodes import iterate_random_steps
from manyways.builders.run_spec import build_run_spec
from manyways.rollout import memory


def build_task(env, **overrides):
    return build_run_spec(env, overrides).task


def get_first_episode_length(task):
    with closing(task.env_factory.open(1)) as envs:
        steps = islice(iterate_random_steps(envs, 0, {}, task.max_steps), 100)
        return next(index for index, step in enumerate(steps) if step.is_episode_end)


class ExclusiveEnv(CounterEnv):
    is_open = False

    def __init__(self):
        if ExclusiveEnv.is_open:
            raise OSError("the port is in use")
        ExclusiveEnv.is_open = True
        super().__init__()

    def close(self):
        ExclusiveEnv.is_open = False


class SharedSimulatorEnv(CounterEnv):
    simulator_state = np.zeros(2, np.float32)

    def __init__(self):
        super().__init__(length=0)
        self.buffer = self.simulator_state


class GlobalGeneratorEnv(CounterEnv):
    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset(seed=seed)

    def _get_obs(self):
        return np.random.rand(2)


class UnseededEnv(CounterEnv):
    def _get_obs(self):
        return np.random.default_rng().random(2)


class SpacesOnlyEnv(gymnasium.Env):
    action_space = spaces.Discrete(2)

    def __init__(self, observation_space):
        self.observation_space = observation_space


def test_environment_that_opens_once_trains_and_is_evaluated_with_one_instance():
    settings = {key: value for key, value in SMALL_PPO.items() if key != "ppo.envs"}
    with pytest.warns(UserWarning, match=r"cannot be opened a second time \(OSError: the port is in use\)"):
        family = manyways.train(ExclusiveEnv, steps=40, settings=settings, progress=False)
    assert manyways.evaluate(family, episodes=2, latents=2).mean_return == 3
    assert not ExclusiveEnv.is_open


def test_instances_that_share_state_are_limited_to_one():
    factory = build_task(SharedSimulatorEnv, max_steps=5).env_factory
    assert factory.fixed_num_envs == 1
    assert "share state" in factory.fixed_num_envs_reason


@pytest.mark.parametrize("env", [GlobalGeneratorEnv, UnseededEnv])
def test_shared_or_unseeded_generator_is_not_interference(env):
    assert build_task(env).fixed_num_envs is None


def test_one_env_and_one_worker_construct_no_second_instance():
    instances = []
    build_task(lambda: instances.append(None) or CounterEnv(), workers=1, ppo={"envs": 1}, max_steps=5)
    assert len(instances) == 1


def test_function_that_returns_the_same_instance_is_rejected():
    env = CounterEnv()
    with pytest.raises(InputError, match="same environment each time"):
        build_task(lambda: env)


def test_time_limit_wrapper_needs_no_spec():
    assert build_task(lambda: TimeLimit(CounterEnv(0), 20_000)).max_steps == 20_000


@pytest.mark.parametrize("max_steps", [2, 9])
def test_max_steps_replaces_the_limit_of_a_wrapper(max_steps):
    task = build_task(lambda: gymnasium.Wrapper(TimeLimit(CounterEnv(0), 4)), max_steps=max_steps)
    assert get_first_episode_length(task) == max_steps


def test_truncation_at_the_default_limit_warns(monkeypatch):
    monkeypatch.setattr("manyways.builders.task.DEFAULT_MAX_STEPS", 4)
    with pytest.warns(UserWarning, match="truncated at the default of 4 steps"):
        collect_rollouts(build_task(CounterEnv, env_args={"length": 0}))


def test_undeclared_episode_above_the_default_limit_is_not_truncated(monkeypatch):
    monkeypatch.setattr("manyways.builders.task.DEFAULT_MAX_STEPS", 10)
    monkeypatch.setattr("manyways.builders.env_defaults._MAX_PROBE_SECONDS", 1e6)
    with pytest.warns(UserWarning, match="episode took 20 steps"):
        run_spec = build_run_spec(CounterEnv, {"env_args": {"length": 20}})
    assert run_spec.config.max_steps == run_spec.task.max_steps == 40


def test_short_undeclared_episodes_keep_the_default_limit():
    run_spec = build_run_spec(CounterEnv, {})
    assert (run_spec.config.max_steps, run_spec.task.max_steps) == (None, 10_000)


@pytest.mark.parametrize(("workers", "num_envs"), [(4, 32), (32, 32), (48, 48)])
def test_every_requested_worker_gets_an_instance(workers, num_envs):
    assert build_run_spec(CounterEnv, {"workers": workers}).config.ppo.envs == num_envs


def test_observation_above_the_size_limit_is_rejected_before_a_reset():
    with pytest.raises(InputError, match="flattens to 2,000,001 numbers"):
        build_task(lambda: SpacesOnlyEnv(spaces.MultiBinary(2_000_001)))


def test_cartpole_contexts_update_the_derived_attributes():
    task = build_task("CartPole-v1", context={"length": (1, 2), "masspole": (1, 3)})
    with closing(task.env_factory.open(1)) as envs:
        envs.reset(np.arange(1), np.arange(1), {"length": [2], "masspole": [3]})
        cartpole = envs.envs[0].unwrapped
    assert (cartpole.total_mass, cartpole.polemass_length) == (4, 6)


def test_each_instance_receives_its_own_copy_of_the_arguments():
    env_args = {"queue": [1, math.inf], "size": (0.7, 2.0), "mode": None, "table": {1: "a"}}
    received = []

    def make_env(**arguments):
        received.append(arguments | {"queue": arguments["queue"][:]})
        arguments["queue"].pop()
        return CounterEnv()

    config = build_run_spec(make_env, {"env_args": env_args, "max_steps": 5}).config
    assert received == [env_args, env_args]
    assert tomli_w.dumps(config.as_dict()["env_args"]) == tomli_w.dumps(config.env_args)


class SimulatorHoldingEnv(CounterEnv):
    """Like Pursuit and Multiwalker, it renders through an inner simulator that has its own `render_mode`."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.env = SimpleNamespace(render_mode=None)

    def render(self):
        return np.zeros((2, 2, 3), np.uint8) if self.env.render_mode == "rgb_array" else None


def test_inner_simulator_receives_the_render_mode():
    with closing(build_task(SimulatorHoldingEnv).env_factory.open(1)) as envs:
        assert envs.render(0).shape == (2, 2, 3)


def make_dict_env():
    sensors = spaces.Dict(near=spaces.Discrete(2), far=spaces.Discrete(3))
    return CounterEnv(observation_space=spaces.Dict(mission=spaces.Text(5), sensors=sensors))


def test_ignore_keys_removes_nested_keys():
    task = build_task(make_dict_env, ignore_keys=["mission", "sensors.far"])
    assert task.obs.names == ["sensors.near[0]", "sensors.near[1]"]
    assert task.env_factory.training_warnings == ()


def test_text_key_is_left_out_with_a_warning():
    task = build_task(make_dict_env)
    assert task.obs.size == 5
    assert "observation['mission']" in task.env_factory.training_warnings[0]


@pytest.mark.parametrize(
    ("env", "overrides", "message"),
    [
        (make_dict_env, {"ignore_keys": ["mision"]}, "Did you mean 'mission'"),
        (make_dict_env, {"ignore_keys": ["mission", "sensors"]}, "removes every key"),
        ("CartPole", {}, "includes its version: CartPole-v1"),
        ("highway-fast-v0", {}, "PACKAGE:highway-fast-v0"),
    ],
)
def test_error_gives_a_form_that_works(env, overrides, message):
    with pytest.raises(InputError, match=message):
        build_task(env, **overrides)


def make_large_env():
    return CounterEnv(observation_space=spaces.Box(0, 1, (100_000,)))


def test_default_rollout_shrinks_only_for_a_large_observation():
    defaults = {"envs": 32, "rollout": 128}
    assert memory.fit_default_rollout(build_task(CounterEnv), 4, defaults) == defaults
    assert memory.fit_default_rollout(build_task(make_large_env), 1, defaults) == {"envs": 8, "rollout": 34}


def test_reduced_rollout_keeps_about_the_size_of_a_minibatch():
    settings = build_run_spec(make_large_env, {}).config.ppo
    assert (settings.envs * settings.rollout, settings.minibatches) == (272, 2)


def test_iteration_larger_than_the_physical_memory_is_rejected(monkeypatch):
    monkeypatch.setattr(memory, "get_physical_memory_bytes", lambda: 8 * 2**30)
    with pytest.raises(InputError, match="about 16 GB, and this machine has 8 GB"):
        memory.check_peak_memory(build_task(make_large_env), 1, 4096, 64, "ppo")
