"""Mocks with the methods of gymnax, JaxMARL and Brax. Each counts its steps, and has a time limit of 3."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from probes import collect_rollouts

from manyways.builders.run_spec import build_run_spec

BOX = SimpleNamespace(low=0, high=9, shape=(1,), dtype=jnp.float32)
DISCRETE = SimpleNamespace(n=2)


@dataclass(frozen=True)
class Params:
    reward: float = 1.0
    max_steps_in_episode: int = 3


class DoneFlagGymnax:
    default_params = Params()

    def observation_space(self, params):
        return SimpleNamespace(spaces={"count": BOX, "category": SimpleNamespace(n=3)})

    def action_space(self, params):
        return DISCRETE

    def observe(self, count):
        return {"count": jnp.float32([count]), "category": 1}

    def reset(self, key, params):
        return self.observe(0), 0

    def step_env(self, key, count, action, params):
        return self.observe(count + 1), count + 1, params.reward, count == 2, {"twice": 2 * count}


class WrappedGymnax:
    """Its `step` returns six values and resets automatically. Its forwarded `step_env` must not be called."""

    def __getattr__(self, name):
        return getattr(DoneFlagGymnax(), name)

    def step(self, key, count, action, params):
        info = {"final_observation": self.observe(count + 1), "twice": 2 * count}
        truncated = count == 2
        next_count = (count + 1) * ~truncated
        return self.observe(next_count), next_count, params.reward, False, truncated, info


class MockJaxMarl:
    agents, num_agents, max_steps = ("early", "late"), 2, 3

    def observation_space(self, agent):
        return BOX

    def action_space(self, agent):
        return DISCRETE

    def get_avail_actions(self, count):
        return {"early": jnp.array([1, 0]), "late": jnp.array([0, 1])}

    def reset(self, key):
        return dict.fromkeys(self.agents, jnp.zeros(1)), jnp.int32(0)

    def step_env(self, key, count, actions):
        done = {"early": count == 0, "late": False, "__all__": count == 2}
        return dict.fromkeys(self.agents, jnp.float32([count + 1])), count + 1, actions, done, {"twice": 2 * count}


class BraxState(NamedTuple):
    obs: Any
    reward: Any
    done: Any
    metrics: dict
    info: dict


class MockBrax:
    action_size, episode_length = 2, 3

    def reset(self, key):
        return BraxState(jnp.zeros(1), jnp.zeros(()), jnp.zeros(()), {"twice": 0.0}, {"truncation": 0.0})

    def step(self, state, action):
        state.metrics["twice"] = 2 * state.obs[0]
        done = jnp.float32(state.obs[0] == 2)
        return state._replace(obs=state.obs + 1, reward=jnp.ones(()), done=done, info={"truncation": done})


@pytest.mark.parametrize("env", [(DoneFlagGymnax(), Params()), WrappedGymnax, MockJaxMarl(), MockBrax])
def test_time_limit_truncates_with_the_final_observation(env):
    steps = collect_rollouts(build_run_spec(env, {"features": ["twice"]}).task)
    assert steps.next_obs[:, -1, 0].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    assert steps.earned[:, -1].tolist() == [1, 2, 3, 1, 2, 3, 1, 2]
    assert steps.features[:3, -1, 0].tolist() == [0, 2, 4]
    assert np.flatnonzero(steps.truncated[:, -1]).tolist() == [2, 5]
    assert not steps.terminated[:, -1].any()


def test_dead_jaxmarl_agent_receives_the_team_reward_until_the_episode_ends():
    class TeamRewardEnv(MockJaxMarl):
        def step_env(self, key, count, actions):
            obs, count, _, done, info = super().step_env(key, count, actions)
            return obs, count, dict.fromkeys(self.agents, jnp.float32(count)), done, info

    steps = collect_rollouts(build_run_spec(TeamRewardEnv(), {"rewards": "shared"}).task)
    assert steps.earned[steps.ended].tolist() == [6] * 12


class LateLimitJaxMarl(MockJaxMarl):
    """Like MPE, it takes one step more than `max_steps`."""

    max_steps = 2


class NestedLimitJaxMarl(MockJaxMarl):
    """Like the coin game, it has inner and outer episodes."""

    max_steps, num_inner_steps, num_outer_steps = None, 1, 3


@pytest.mark.parametrize("env_class", [LateLimitJaxMarl, NestedLimitJaxMarl])
def test_jaxmarl_episode_is_truncated_at_its_own_last_step(env_class):
    steps = collect_rollouts(build_run_spec(env_class(), {"rewards": "individual"}).task)
    assert np.flatnonzero(steps.truncated[:, 0]).tolist() == [2, 5]


class LogState(NamedTuple):
    env_state: Any


class CountState(NamedTuple):
    step_count: Any


class LoggedHanabi(MockJaxMarl):
    """Has `get_legal_moves`, which takes the state that a log wrapper nests."""

    def get_avail_actions(self, state):
        raise NotImplementedError

    def get_legal_moves(self, state):
        return super().get_avail_actions(state.step_count)

    def reset(self, key):
        obs, count = super().reset(key)
        return obs, LogState(CountState(count))

    def step_env(self, key, state, actions):
        obs, count, *rest = super().step_env(key, state.env_state.step_count, actions)
        return obs, LogState(CountState(count)), *rest


def test_jaxmarl_legal_moves_are_masks_under_a_log_wrapper():
    env = build_run_spec(LoggedHanabi(), {"rewards": "individual"}).task.env_factory.jax_env
    assert env.view(env.reset(jax.random.key(0), {})).mask.tolist() == [[True, False], [False, True]]


class MockPlayground:
    action_size = 2
    _config = SimpleNamespace(episode_length=6, action_repeat=2)
    reset = MockBrax.reset

    def step(self, state, action):
        return state._replace(obs=state.obs + 1, reward=state.obs[0])


def test_playground_config_sets_the_action_repeat_and_the_episode_length():
    env = build_run_spec(MockPlayground, {}).task.env_factory.jax_env
    state = env.reset(jax.random.key(0), {})
    for _ in range(2):
        state, outcome = env.step(state, jnp.zeros((1, 2)), jnp.zeros(2), {})
    assert (env.spec.max_steps, outcome.reward.tolist()) == (3, [2 + 3])


@pytest.fixture(scope="module")
def gymnax_steps():
    return collect_rollouts(build_run_spec(DoneFlagGymnax, {"context": {"reward": (2, 3)}}).task)


def test_gymnax_parameter_is_a_context(gymnax_steps):
    np.testing.assert_allclose(gymnax_steps.reward, gymnax_steps.context[..., 0])


def test_nested_gymnax_observation_is_flattened(gymnax_steps):
    assert gymnax_steps.obs[1, 0].tolist() == [1, 0, 1, 0]
