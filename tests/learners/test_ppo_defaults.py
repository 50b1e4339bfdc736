from dataclasses import replace

import pytest
from probes import CounterEnv

from manyways.builders.run_spec import build_run_spec
from manyways.learners.ppo import PPO


@pytest.mark.parametrize(
    ("max_steps", "gamma", "steps"), [(100, 0.99, 1_000_000), (750, 0.996, 1_500_000), (5000, 0.997, 2_000_000)]
)
def test_discount_and_steps_follow_the_time_limit(max_steps, gamma, steps):
    config = build_run_spec(CounterEnv, {"max_steps": max_steps}).config
    assert (config.ppo.gamma, config.steps) == (gamma, steps)


@pytest.mark.parametrize(("step_seconds", "rollout_size"), [(1e-4, 4096), (0.04, 256)])
def test_a_slow_environment_gets_small_rollouts(step_seconds, rollout_size):
    task = build_run_spec(CounterEnv, {}).task
    task = replace(task, env_factory=replace(task.env_factory, step_seconds=step_seconds))
    settings = PPO.get_config_defaults(task)["ppo"]
    assert settings["envs"] * settings["rollout"] == rollout_size
