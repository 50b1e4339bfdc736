"""A user's compiled environment: malformed values, x64 mode, long episodes, and contexts with a bot."""

from contextlib import closing
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import LATENTS, SMALL_PPO

import manyways
from manyways import Env, InputError, Outcome, Range, Spec, View
from manyways.adapters.jax_shape_validation import validate_jax_shapes
from manyways.builders.run_spec import build_run_spec
from manyways.core.action_layout import ActionLayout
from manyways.core.observation_layout import ObsLayout
from manyways.pipeline.env_validation import validate_env
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec

BOX = spaces.Box(-np.inf, np.inf, (3,))
SPEC = Spec(BOX, spaces.Discrete(4), agents=2, max_steps=5, features=("speed",), rewards="shared", masked=True)
VALID_FIELDS = {
    "obs": np.zeros((2, 3), np.float32),
    "alive": np.ones(2, bool),
    "mask": np.ones((2, 4), bool),
    "reward": np.zeros(2, np.float32),
    "terminated": np.zeros(2, bool),
    "truncated": np.zeros(2, bool),
    "features": np.zeros((2, 1), np.float32),
    "state": {"position": np.zeros(2, np.float32)},
}
ARRAYS = st.builds(np.ones, st.lists(st.integers(1, 4), max_size=3), st.sampled_from([bool, np.int32, np.float32]))


class ScriptedEnv(Env):
    spec = SPEC

    def __init__(self, spec=SPEC, **fields):
        self.spec = spec
        self.fields = VALID_FIELDS | fields

    def reset(self, key, context):
        return {"position": jnp.zeros(2)}

    def view(self, state):
        return View(*(self.fields[name] for name in ("obs", "alive", "mask")))

    def step(self, state, action, noise, context):
        fields = self.fields
        return fields["state"], Outcome(fields["reward"], fields["terminated"], fields["features"], fields["truncated"])


@settings(max_examples=100)
@given(field=st.sampled_from(list(VALID_FIELDS)), value=ARRAYS | st.sampled_from([1.0, "1", {"a": 1}, [1, 1]]))
def test_value_has_a_usable_shape_or_is_rejected_by_name(field, value):
    try:
        validate_jax_shapes("env", ScriptedEnv(**{field: value}))
    except InputError as error:
        assert field in str(error) and "failed in" not in str(error)
    else:
        valid_value = VALID_FIELDS[field]
        assert value.size == valid_value.size or (field in ("reward", "terminated", "truncated") and value.size == 1)
        assert value.dtype == bool or field not in ("alive", "terminated", "truncated")


def test_state_whose_dtype_changes_is_rejected_with_its_key():
    with pytest.raises(InputError, match=r"state\['position'\] as an array of int32 .* expected an array of float32"):
        build_run_spec(ScriptedEnv(state={"position": np.zeros(2, np.int32)}), {})


@pytest.mark.parametrize(
    ("space", "fields", "message"),
    [
        (spaces.Dict(cell=spaces.Discrete(3)), {"obs": {"cell": np.array([0, 3])}}, r"\['cell'\] has the value 3"),
        (spaces.Box(0, 255, (2, 2, 1), np.uint8), {"obs": np.full((2, 2, 2, 1), 0.5)}, "has the value 0.5"),
        (BOX, {"mask": np.zeros((2, 4), bool)}, "mask leaves no legal action"),
    ],
)
def test_value_that_training_would_misread_is_rejected(space, fields, message):
    task = build_run_spec(ScriptedEnv(replace(SPEC, observation_space=space), **fields), {}).task
    with pytest.raises(InputError, match=message):
        validate_env(task)


def test_values_of_a_dead_agent_are_not_validated():
    spec = replace(SPEC, observation_space=spaces.Discrete(3))
    env = ScriptedEnv(spec, obs=np.array([2, -1]), alive=np.array([True, False]), mask=np.array([[1] * 4, [0] * 4]))
    assert validate_env(build_run_spec(env, {}).task) == []


class CountingEnv(Env):
    """Terminates at `length` steps, which it does not declare."""

    spec = Spec(spaces.Box(0, 1, (1,)), spaces.Discrete(2), features=("action",))

    def __init__(self, length):
        self.length = length

    def reset(self, key, context):
        return jnp.zeros(1, int)

    def view(self, step_count):
        return View(step_count[None] / self.length, jnp.ones(1, bool))

    def step(self, step_count, action, noise, context):
        return step_count + 1, Outcome(jnp.ones(1), step_count + 1 == self.length, action[None].astype(float))


def test_undeclared_episode_of_20000_steps_is_not_truncated():
    with pytest.warns(UserWarning, match="episode took 20,000 steps"):
        assert build_run_spec(CountingEnv(20_000), {}).config.max_steps == 40_000


def test_run_in_x64_mode_trains_and_acts():
    def make_env():
        jax.config.update("jax_enable_x64", True)
        env = CountingEnv(jnp.float64(3))
        env.spec = replace(env.spec, max_steps=5)
        return env

    try:
        with pytest.warns(UserWarning, match="jax_enable_x64 is off during this call"):
            family = manyways.train(make_env, steps=640, quality=0, settings=SMALL_PPO, progress=False)
        latent = family.sample(1, 0)[0]
        action = family.act(np.zeros(1), latent, deterministic=True)
        jax.config.update("jax_enable_x64", True)
        assert family.act(np.zeros(1), latent, deterministic=True) == action
    finally:
        jax.config.update("jax_enable_x64", False)
    assert family.summary["episode_length"] == 3


class ContextEchoEnv(Env):
    """Both agents observe both contexts."""

    spec = Spec(
        spaces.Box(0, 9, (2,)),
        spaces.Discrete(2),
        agents=2,
        max_steps=3,
        contexts={"grip": Range(1, 1), "power": Range(4, 5)},
        rewards="individual",
    )

    def reset(self, key, context):
        return jnp.tile(jnp.stack([context["grip"], context["power"]]), (2, 1))

    def view(self, state):
        return View(state, jnp.ones(2, bool))

    def step(self, state, action, noise, context):
        return state, Outcome(jnp.zeros(2), jnp.zeros(2, bool), jnp.zeros((2, 0)))


def reset_with_contexts(task):
    with closing(task.env_factory.open(1)) as envs:
        view = envs.reset(np.arange(1), np.arange(1), {"grip": [2.5], "power": [4.25]})
        return envs.step(np.zeros((1, 1), int), view.alive).view.obs.ravel().tolist()


def test_contexts_reach_a_compiled_environment_with_a_python_bot():
    overrides = {"agents": "agent_0", "others": lambda obs: 0, "context": {"grip": (2, 3)}}
    task = build_run_spec(ContextEchoEnv(), overrides).task
    assert task.visible == ("grip", "power")
    assert reset_with_contexts(task) == [2.5, 4.25]


def test_opponent_family_in_python_observes_its_context(monkeypatch):
    spec = ContextEchoEnv.spec
    layouts = ObsLayout.from_space(spec.observation_space, "obs"), ActionLayout.from_space(spec.action_space, "action")
    policy_spec = PolicySpec(*layouts, LATENTS, NetworkSettings(width=8), (("power", Range(4, 5)),))
    opponents = manyways.Family(Policy.initialize(policy_spec, np.random.default_rng(0)), {})
    contexts = []
    agent_class = type(opponents.agent(LATENTS.sample(1, np.random.default_rng(0))[0]))
    monkeypatch.setattr(agent_class, "act", lambda self, obs, context, mask: contexts.append(context) or 0)
    overrides = {"agents": "agent_0", "others": opponents, "features": lambda obs, action, info: {"grip": obs[0]}}
    reset_with_contexts(build_run_spec(ContextEchoEnv(), overrides).task)
    assert contexts[-1] == {"power": 4.25}
