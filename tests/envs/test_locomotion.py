import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest

from manyways.core.errors import EnvError, InputError
from manyways.envs.locomotion import ENV, PRESETS

pytest.importorskip("mujoco")

GYMNASIUM_IDS = {"walker2d": "Walker2d-v5", "ant": "Ant-v5"}


def reset_envs(env, env_indices, seeds, **overrides):
    values = {name: bounds.high for name, bounds in env.spec.contexts.items()} | overrides
    context = {name: np.full(len(env_indices), value, np.float32) for name, value in values.items()}
    return env.reset(np.array(env_indices), np.array(seeds), context)


def open_env(name, num_envs=1, num_threads=1, **overrides):
    env = ENV.parse(PRESETS[name][1]).open(num_envs, num_threads)
    reset_envs(env, range(num_envs), [0] * num_envs, **overrides)
    return env


def sample_actions(env, steps):
    shape = (steps, env.num_envs, 1, *env.spec.action_space.shape)
    return np.random.default_rng(0).uniform(-1, 1, shape).astype(np.float32)


def step_env(env, action=0.0):
    action = np.broadcast_to(action, (env.num_envs, 1, *env.spec.action_space.shape))
    return env.step(action, np.ones((env.num_envs, 1), bool))


def assert_matches_gymnasium(env, reference, **overrides):
    """Compare 300 steps, with resets, against `reference`. Return the observations."""
    observations = []
    episodes = 0
    terminated = True
    for action in sample_actions(env, 300):
        if terminated:
            episodes += 1
            first = reset_envs(env, [0], [episodes], **overrides).obs[0, 0]
            np.testing.assert_allclose(first, reference.reset(seed=episodes)[0], atol=1e-6)
        view, outcome = step_env(env, action)
        obs, reward, terminated, _, _ = reference.step(action[0, 0])
        np.testing.assert_allclose(view.obs[0, 0], obs, atol=1e-5)
        assert outcome.reward[0, 0] == pytest.approx(reward, abs=1e-5)
        assert outcome.terminated[0, 0] == terminated
        observations.append(obs)
    assert episodes > 1
    return np.array(observations)


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_equals_gymnasium_step_by_step(name):
    env, reference = open_env(name), gymnasium.make(GYMNASIUM_IDS[name])
    assert env.spec.observation_space.shape == reference.observation_space.shape
    assert env.spec.action_space == reference.action_space
    assert env.spec.max_steps == reference.spec.max_episode_steps
    observations = assert_matches_gymnasium(env, reference)
    if name == "ant":
        assert observations[:, 27:].any(axis=1).sum() > 30  # the comparison covered nonzero contact forces


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_contexts_equal_an_edited_gymnasium_model(name):
    reference = gymnasium.make(GYMNASIUM_IDS[name])
    model = reference.unwrapped.model
    model.opt.gravity[2] = -4.05
    model.geom_friction[:] *= 0.25
    model.actuator_gear[2] *= 0.5
    env = open_env(name, friction=3.0, strength_1=0.0)  # an earlier episode's context must not persist
    assert_matches_gymnasium(env, reference, gravity=4.05, friction=0.25, strength_2=0.5)


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_instances_are_independent_of_order_threads_and_inactive_instances(name):
    batched_env, single_env = open_env(name, num_envs=3, num_threads=2), open_env(name)
    view = reset_envs(batched_env, [2, 0], [7, 8], gravity=[5.0, 15.0])
    np.testing.assert_array_equal(view.obs[:1], reset_envs(single_env, [0], [7], gravity=5.0).obs)
    for step_index, action in enumerate(sample_actions(batched_env, 40)):
        active = np.array([[True], [False], [step_index % 3 > 0]])
        action[~active] = 1e30
        batched_step = batched_env.step(action, active)
        assert all(np.isfinite(array).all() for array in (batched_step.view.obs, *batched_step.outcome[:3]))
        if active[2, 0]:
            single_step = step_env(single_env, action[2])
            for a, b in zip(
                (batched_step.view.obs, *batched_step.outcome[:3]),
                (single_step.view.obs, *single_step.outcome[:3]),
                strict=True,
            ):
                np.testing.assert_array_equal(a[2], b[0])


def test_step_does_not_overwrite_earlier_results():
    env = open_env("ant")
    first = step_env(env)
    arrays = (first.view.obs, *first.outcome[:3])
    copies = [array.copy() for array in arrays]
    step_env(env, 1.0)
    np.testing.assert_equal(list(arrays), copies)


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_jumping_rewards_forward_speed_only_when_airborne(name):
    env = open_env(f"{name}/both", num_envs=2, task=[0, 1], ceiling=9.0)
    foot_count = len(env.robot.foot_geoms)
    env.batch.qpos[:, env.robot.height_index] += 1.5  # above the standard task's healthy height
    env.batch.qvel[:, 0] = 2.0
    outcome = step_env(env).outcome
    assert not outcome.terminated.any() and not outcome.features[:, 0, :foot_count].any()
    assert outcome.reward[:, 0] == pytest.approx(3.0, abs=0.3)

    reset_envs(env, [0, 1], [0, 0], task=[0, 1], ceiling=9.0)
    for _ in range(80):
        standing = step_env(env).outcome
    assert standing.features[:, 0, :foot_count].any()
    env.batch.qvel[:, 0] = 0.3
    walk, jump = step_env(env).outcome.reward[:, 0]
    assert walk > 1.05 and jump == pytest.approx(1.0, abs=0.02)
    env.batch.qvel[:, 0] = -0.3
    walk, jump = step_env(env).outcome.reward[:, 0]
    assert walk == jump < 0.95


def test_ceiling_cost_applies_only_to_walking():
    env = open_env("walker2d/both", num_envs=4, task=[0, 0, 1, 1], ceiling=[0.96, 1.5, 0.96, 1.5])
    view, outcome = step_env(env)
    low, high, low_jump, high_jump = outcome.reward[:, 0]
    assert high - low == pytest.approx(20 * (view.obs[0, 0, 0] - 0.96), rel=1e-4)
    assert low_jump == high_jump


def test_an_upside_down_ant_terminates():
    env = open_env("ant/jump", num_envs=2)
    env.batch.qpos[1, 3:7] = 0, 1, 0, 0
    assert step_env(env).outcome.terminated[:, 0].tolist() == [False, True]


def test_features_name_the_right_foot_and_joint():
    env = open_env("walker2d")
    env.batch.qpos[0, 1] = 1.205
    env.batch.joint("leg_left_joint").qpos = -1.5
    features = dict(zip(env.spec.features, step_env(env).outcome.features[0, 0], strict=True))
    assert (features["contact_right"], features["contact_left"]) == (1, 0)
    assert (features["leg_right"], features["leg_left"]) == pytest.approx((0, -1.5), abs=0.05)


@pytest.mark.parametrize("name", GYMNASIUM_IDS)
def test_walk_jump_and_both_have_equal_spaces_and_context_names(name):
    walk, jump, both = (ENV.parse(PRESETS[f"{name}/{task}"][1]).spec for task in ("walk", "jump", "both"))
    for spec in (walk, jump):
        assert (spec.observation_space, spec.action_space) == (both.observation_space, both.action_space)
        assert list(spec.contexts) == list(both.contexts)
    varying = [context for context, bounds in both.contexts.items() if bounds.low < bounds.high]
    assert varying == ["gravity", "ceiling", "task"]


@pytest.mark.parametrize("change", [{"task": 2}, {"friction": -1}])
def test_invalid_context_error_names_the_context(change):
    with pytest.raises(InputError, match=next(iter(change))):
        open_env("walker2d/both", **change)


def test_a_diverged_simulation_is_reported(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # MuJoCo writes a log file
    with pytest.raises(EnvError, match="diverged"):
        step_env(open_env("walker2d", strength_0=1e12), 1.0)


def test_mujoco_is_imported_only_on_open():
    code = "import sys; sys.modules['mujoco'] = None; from manyways.envs.locomotion import ENV; ENV().open(1)"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "InputError: mujoco.batch requires the 'mujoco' extra" in result.stderr


def test_render_shows_the_requested_instance():
    env = open_env("walker2d/walk", num_envs=3)
    env.batch.qpos[2, 3] = -1.5
    with warnings.catch_warnings(action="ignore"):
        first, same, bent = (env.render(env_index) for env_index in range(3))
    env.close()
    if first is None:
        pytest.skip("neither EGL nor OSMesa is installed")
    assert first.shape == (240, 320, 3) and first.dtype == np.uint8
    changed = [(abs(first.astype(int) - other) > 8).any(axis=2).sum() for other in (same, bent)]
    assert changed[0] == 0 and changed[1] > 300


def test_render_without_opengl_warns_and_returns_none(monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    monkeypatch.setattr(sys, "platform", "linux")
    for backend in ("egl", "osmesa"):
        monkeypatch.setitem(sys.modules, f"mujoco.{backend}", None)
    with pytest.warns(UserWarning, match="cannot render"):
        assert open_env("ant").render(0) is None
