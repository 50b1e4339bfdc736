import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from probes import CounterEnv

import manyways
from manyways import InputError
from manyways.builders.run_spec import build_run_spec, load_run_spec
from manyways.config.recipes import load_recipes
from manyways.storage.run_directory import RunDirectory


@pytest.mark.parametrize("name", load_recipes())
def test_stored_config_of_a_recipe_resolves_to_itself(name, tmp_path):
    config = build_run_spec(name, {}).config
    (tmp_path / "config.toml").write_text(config.as_toml())
    assert build_run_spec(tmp_path / "config.toml", {}).config.as_dict() == config.as_dict()


def test_arguments_override_the_file_which_overrides_its_recipe(tmp_path):
    (tmp_path / "a.toml").write_text('env = "paper/cartpole"\nsteps = 1e5\nseed = 1\n[ppo]\nepochs = 3\n')
    config = build_run_spec(str(tmp_path / "a.toml"), {"seed": 4}).config
    assert (config.env, config.ppo.envs) == ("cartpole", 40)
    assert (config.steps, config.ppo.epochs) == (100_000, 3)
    assert config.seed == 4


def test_minutes_replace_the_default_steps():
    assert build_run_spec("Pendulum-v1", {"minutes": 2}).config.steps is None


def test_features_select_preference_on_sac_for_a_continuous_python_environment():
    config = build_run_spec("Pendulum-v1", {"features": [0]}).config
    assert (config.method, config.learner) == ("preference", "sac")


class MethodWithDefaults(manyways.Method):
    first: int = 0
    second: int = 0

    def get_default_learner(self, run):
        return "sac"

    def get_default_arguments(self, run):
        return {"first": 1, "second": 1} if run.learner == "sac" else {}


def test_user_method_declares_defaults_that_settings_override():
    run_spec = build_run_spec("point", {"method": MethodWithDefaults, "method_args": {"second": 2}})
    assert (run_spec.config.learner, run_spec.method.first, run_spec.method.second) == ("sac", 1, 2)


@pytest.mark.parametrize(
    ("env", "is_jittable", "fixed_num_envs", "is_timed"),
    [
        ("cartpole", True, None, False),
        (CounterEnv, False, None, True),
        (lambda: SyncVectorEnv([CounterEnv] * 2), False, 2, False),
    ],
)
def test_env_factory_states_its_capabilities(env, is_jittable, fixed_num_envs, is_timed):
    env_factory = build_run_spec(env, {}).task.env_factory
    assert env_factory.is_jittable == is_jittable
    assert env_factory.fixed_num_envs == fixed_num_envs
    assert (env_factory.step_seconds is not None) == is_timed


@pytest.mark.parametrize(("others", "is_jittable"), [("random", True), (lambda obs: 0, False)])
def test_only_python_opponents_make_a_jax_environment_unjittable(others, is_jittable):
    task = build_run_spec("soccer", {"agents": "agent_0", "others": others}).task
    assert (task.env_factory.is_jittable, task.spec.agents) == (is_jittable, 1)


@pytest.mark.parametrize("others", ["random", lambda obs: 0], ids=["jax", "python"])
def test_declared_features_are_kept_with_opponents(others):
    task = build_run_spec("soccer", {"agents": "agent_0", "others": others}).task
    assert task.feature_names == build_run_spec("soccer", {}).task.feature_names


def test_run_stored_with_opponents_and_observation_features_resumes_with_them(tmp_path):
    (tmp_path / "config.toml").write_text('format = 1\nenv = "soccer"\nagents = "agent_0"\nothers = "random"\n')
    assert load_run_spec(RunDirectory(tmp_path), {}).task.feature_names[0] == "obs[0]"


class PPOOnlyMethod(manyways.Method):
    refuses = (("sac", "it needs on-policy data."),)


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("cartpol", {}, "Unknown environment 'cartpol'. Did you mean 'cartpole'"),
        ("CartPole-v9", {}, "Did you mean 'CartPole-v"),
        ("cartpole", {"method": "adapt"}, "Unknown method 'adapt'. Did you mean 'adap'"),
        ("cartpole", {"settings": {"ppo.epoch": 3}}, "Did you mean 'ppo.epochs'"),
        ("cartpole", {"settings": {"ppo.epochs": 0}}, "ppo.epochs = 0"),
        ("cartpole", {"steps": "1.5"}, "steps"),
        ("cartpole", {"quality": 90}, "quality = 90"),
        ("cartpole", {"env_args": {"max_step": 3}}, "Did you mean 'max_steps'"),
        ("cartpole", {"features": ["positon"]}, "Did you mean 'position'"),
        ("cartpole", {"features": [4]}, "outside the observation"),
        ("cartpole", {"context": {"wind": (0, 1)}}, "Unknown context 'wind'"),
        ("cartpole", {"context": {"gravity": (9, 1)}}, "low end first"),
        ("cartpole", {"settings": {"learner": "sac"}}, "SAC needs continuous actions"),
        ("cartpole", {"method": "diayn-star", "settings": {"members": 3}}, "Use method=diayn"),
        ("cartpole", {"settings": {"ppo.envs": 10**6, "ppo.rollout": 10**6}}, "would take about .* Lower ppo.envs"),
        ("point", {"settings": {"learner": "sac", "sac.replay": 10**11}}, "Lower sac.replay"),
        ("point", {"method": PPOOnlyMethod, "settings": {"learner": "sac"}}, "it needs on-policy data"),
        ("CartPole-v1", {"context": {"gravty": (0, 1)}}, "Did you mean 'gravity'"),
        ("CartPole-v1", {"env_args": {"colour": 1}}, "colour"),
        ("CartPole-v1", {"env_args": {"render_mode": object()}}, "pass a function instead"),
        ("CartPole-v1", {"features": lambda obs, action, info: 3}, "must return"),
        ("soccer", {"others": "random"}, "requires --agents"),
        ("cartpole", {"agents": "agent_0"}, "several agents"),
        ("nowhere.py:make", {}, "There is no file nowhere.py"),
        (CounterEnv(), {}, "Pass a function"),
        (lambda: 3, {}, "must return a Gymnasium"),
        (lambda: CounterEnv(action_space=spaces.Text(3)), {}, "action is a Text space"),
        (lambda: CounterEnv(action_space=spaces.Box(0, np.inf)), {"settings": {"learner": "sac"}}, "bounded actions"),
    ],
)
def test_invalid_input_is_reported_before_anything_is_written(env, arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        manyways.train(env, out=tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()
