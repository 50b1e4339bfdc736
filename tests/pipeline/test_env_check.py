import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from probes import SMALL_PPO, CounterEnv
from typer.testing import CliRunner

import manyways
from manyways.cli import app


class NonconformingEnv(CounterEnv):
    """Ignores its seed, exceeds its observation bounds and never terminates."""

    def __init__(self):
        super().__init__(length=0)
        self.observation_space = spaces.Box(-1, 1, (2,))

    def _get_obs(self):
        return self.buffer + np.random.default_rng().random(2, np.float32)


class FourValueStepEnv(CounterEnv):
    def step(self, action):
        return super().step(action)[1:]


@pytest.fixture(autouse=True)
def shorten_check(monkeypatch):
    monkeypatch.setattr("manyways.builders.env_defaults._MAX_PROBE_SECONDS", 0)
    monkeypatch.setattr("manyways.pipeline.env_check._ROLLOUT_SECONDS", 0.3)
    monkeypatch.setattr("manyways.pipeline.env_check._TRAINING_SECONDS", 0.1)


def test_valid_environment_has_no_errors_or_warnings(monkeypatch):
    monkeypatch.setattr("manyways.pipeline.env_check._ROLLOUT_SECONDS", np.inf)  # every episode must finish
    result = manyways.check("CartPole-v1", context={"gravity": (5, 15)}, steps=10_000, settings=SMALL_PPO)
    assert (result.faults, result.warnings, result.lives, result.draws) == ([], [], 8, True)
    assert result.random_return == result.mean_length > 8
    assert result.training_steps == 10_000
    assert result.training_seconds > 0


def test_context_without_an_effect_is_an_error():
    result = CliRunner().invoke(app, ["check", "CartPole-v1", "--randomize", "screen_width=500:600"])
    assert result.exit_code == 2
    assert "The context 'screen_width' changes nothing" in result.stdout


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (FourValueStepEnv, "must return (obs, reward, terminated, truncated, info)"),
        (lambda: CounterEnv(failure="obs"), "NaN or infinite observation 'obs[1]'"),
        (lambda: CounterEnv(observation_space=spaces.Dict(chat=spaces.Text(5))), "observation.chat is a Text space"),
        (lambda: gymnasium.make("CartPole-v1").spec, "got EnvSpec"),
    ],
)
def test_error_names_its_cause(env, message):
    assert message in manyways.check(env).faults[0]


@pytest.mark.parametrize(
    ("env", "options", "messages"),
    [
        (NonconformingEnv, {}, ["outside its declared range", "No episode ended", "gave a different episode"]),
        (CounterEnv, {"features": ["pair"]}, ["random-policy episodes had return 3", "never changed"]),
    ],
)
def test_each_problem_has_its_own_warning(env, options, messages, monkeypatch):
    monkeypatch.setattr("manyways.pipeline.env_check._estimate_training_time", lambda run_spec, result: None)
    warnings = " ".join(manyways.check(env, **options).warnings)
    assert [message for message in messages if message not in warnings] == []
