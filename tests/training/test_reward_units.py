from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from manyways.builders.run_spec import build_run_spec
from manyways.core.env import Env
from manyways.envs.cartpole import ENV as CARTPOLE
from manyways.policy.network import Network, NetworkSettings
from manyways.training.inherited_state import apply_warm_start, load_inherited_fields
from manyways.training.reward_units import ValueMap, _map_task_output, convert_reward_units, fit_value_map
from manyways.training.trainer import Trainer

GAMMA = 0.9
STORED_RUNS = Path(__file__).parents[1] / "stored/format-1"


def fit_to_rewards(rewards, value, next_value):
    no_ends = np.zeros(rewards.shape, bool)
    steps = SimpleNamespace(reward=rewards, valid=~no_ends, terminated=no_ends, ended=no_ends)
    return fit_value_map(steps, value, next_value, GAMMA)


@pytest.mark.parametrize(("scale", "shift"), [(100, 0), (0.01, 0), (100, -500), (1, 20), (1, 0)])
def test_fit_recovers_the_scale_and_shift_of_a_noisy_reward(scale, shift):
    rng = np.random.default_rng(0)
    values = rng.normal(10, 1, (129, 32))
    rewards = values[:-1] - GAMMA * values[1:] + rng.normal(0, 0.1, (128, 32))
    value_map = fit_to_rewards(scale * rewards + shift, values[:-1], values[1:])
    expected = pytest.approx((scale, shift / (1 - GAMMA)), rel=0.05, abs=0.3 * scale)
    assert value_map == (None if (scale, shift) == (1, 0) else expected)


@pytest.mark.parametrize(("reward", "expected"), [(1, None), (50, pytest.approx((50, 0), abs=1e-6))])
def test_constant_reward_is_taken_to_be_scaled(reward, expected):
    values = np.full((64, 2), 1 / (1 - GAMMA))
    assert fit_to_rewards(np.full((64, 2), reward), values, values) == expected


def test_steps_without_a_sparse_reward_leave_the_units_unchanged():
    values = GAMMA ** np.arange(70, 5, -1.0)[:, None] + np.random.default_rng(0).normal(0, 0.01, (65, 32))
    assert fit_to_rewards(np.zeros((64, 32)), values[:-1], values[1:]) is None


def test_only_the_task_column_of_a_modulated_critic_is_mapped():
    rng = np.random.default_rng(0)
    network = Network(NetworkSettings(kind="modulated", width=4), 2, 2, 3, rng, critic=True)
    network.modulation.head_weight[:] = rng.normal(size=network.modulation.head_weight.shape)
    inputs, latents = rng.normal(size=(2, 5, 2)).astype(np.float32)
    expected = np.asarray(network(inputs, latents)) * [[3, 1, 1]] + [[7, 0, 0]]
    np.testing.assert_allclose(_map_task_output(network, 3, 7)(inputs, latents), expected, rtol=1e-4, atol=1e-5)


def load_trainer(env, source):
    return closing(Trainer(build_run_spec(env, {"start_from": source})))


def test_duplex_keeps_the_balance_between_its_task_and_diversity_rewards():
    with load_trainer("racing", STORED_RUNS / "racing-duplex") as trainer:
        state = trainer.learner_state
        state = state._replace(**load_inherited_fields(trainer.run_spec, trainer.learner, state))
    state = state._replace(method_state=state.method_state._replace(chi=np.float32(0.5)))
    converted = convert_reward_units(state, trainer.run_spec.method, ValueMap(100, 0), GAMMA)
    assert converted.method_state.chi == 50
    assert float(converted.advantages.std[0]) == pytest.approx(100 * float(state.advantages.std[0]), rel=1e-3)


def test_sac_values_follow_the_map():
    with load_trainer("point", STORED_RUNS / "point-domino-sac-history") as trainer:
        state = trainer.learner_state
        state = state._replace(**load_inherited_fields(trainer.run_spec, trainer.learner, state))
        _, rollout = trainer.collector.collect(trainer.rollout_state, state.policy, np.uint32(0))
    batch = rollout.flatten()
    converted = convert_reward_units(state, trainer.run_spec.method, ValueMap(100, -30), GAMMA)
    before, after = (
        trainer.learner.build_lens(each).values(batch, batch.latent)["task"] for each in (state, converted)
    )
    np.testing.assert_allclose(after, 100 * before - 30, rtol=1e-3, atol=1e-2)


class ScaledCartPole(Env):
    def __init__(self, scale):
        self.env = CARTPOLE()
        self.scale = scale

    @property
    def spec(self):
        return self.env.spec

    def reset(self, key, context):
        return self.env.reset(key, context)

    def view(self, state):
        return self.env.view(state)

    def step(self, state, action, noise, context):
        state, outcome = self.env.step(state, action, noise, context)
        return state, outcome._replace(reward=self.scale * outcome.reward)


def test_warm_start_converts_the_critic_to_a_scaled_reward(cartpole_run):
    with load_trainer(ScaledCartPole(100), cartpole_run) as trainer:
        old_returns = load_inherited_fields(trainer.run_spec, trainer.learner, trainer.learner_state)["returns"]
        apply_warm_start(trainer)
    assert trainer.learner_state.returns.mean[0] == pytest.approx(100 * old_returns.mean[0], rel=0.3)
