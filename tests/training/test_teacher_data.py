from dataclasses import replace
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from gymnasium import spaces

from manyways import InputError, Range, Sphere
from manyways.core.action_layout import ActionLayout
from manyways.core.observation_layout import ObsLayout
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import PolicySpec
from manyways.training.teacher_data import load_demonstrations, query_teacher

OBS_SPACE = spaces.Dict({"cell": spaces.Discrete(3, start=1), "position": spaces.Box(-9, 9, (2,))})
ACTION_SPACE = spaces.Dict({"force": spaces.Box(0, 10, (2,)), "gear": spaces.Discrete(3, start=-1)})
DEMONSTRATIONS = {
    "observations.cell": [1, 3],
    "observations.position": [[0.5, 1], [2, 3]],
    "actions.force": [[0, 7.5], [5, 99]],
    "actions.gear": [-1, 1],
    "action_masks": [[1, 0, 0], [0, 1, 1]],
    "contexts.wind": [0.25, 0.5],
}
FLAT_OBS = np.float32([[1, 0, 0, 0.5, 1], [0, 0, 1, 2, 3]])
STEPS = SimpleNamespace(
    obs=FLAT_OBS, mask=np.array([[1, 0, 0], [0, 1, 1]], bool), context=np.float32([[0.25], [0.5]]), policy_state=None
)


def build_spec(action_space=ACTION_SPACE):
    obs = ObsLayout.from_space(OBS_SPACE, "observation")
    actions = ActionLayout.from_space(action_space, "action")
    return PolicySpec(obs, actions, Sphere(), NetworkSettings(), (("wind", Range(0, 1)),), masked=True)


def load_arrays(directory, arrays, spec=None):
    np.savez(directory / "steps.npz", **{key: value for key, value in arrays.items() if value is not None})
    return load_demonstrations(directory / "steps.npz", spec or build_spec())


def test_demonstrations_are_flattened_and_actions_are_rescaled_and_clipped(tmp_path):
    steps = load_arrays(tmp_path, DEMONSTRATIONS)
    np.testing.assert_array_equal(steps.stacked_obs, FLAT_OBS)
    np.testing.assert_array_equal(steps.action, [[0, -1, 0.5], [2, 0, 1]])
    np.testing.assert_array_equal(steps.mask, STEPS.mask)
    np.testing.assert_array_equal(steps.context, STEPS.context)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("observations.position", np.zeros((2, 3)), r"'observations.position' has shape \(2, 3\).*\(steps, 2\)"),
        ("observations.cell", None, "'observations.cell' is missing"),
        ("observations.cell", [], r"'observations.cell' has shape \(0,\)"),
        ("observations.cell", [1, 4], "'cell'.* has the value 4"),
        ("actions.gear", [0, 0, 0], "'actions.gear' has 3 rows; expected 2"),
        ("actions.gear", [-1, 2], "actions.gear has the value 2"),
        ("actions.gear", [-1, 0.5], "actions.gear has the value 0.5"),
        ("actions.gear", ["a", "b"], "'actions.gear' has shape .* dtype <U1"),
        ("actions.gear", np.array([{}, {}]), "'actions.gear' cannot be read"),
        ("actions.force", [[0, 0], [0, np.nan]], "'actions.force' has a NaN or infinite value in row 1"),
        ("action_masks", [[1, 0, 0], [1, 1, 0]], "option 2 in row 1"),
        ("contexts.wind", None, "'contexts.wind' is missing"),
    ],
)
def test_invalid_demonstrations_are_refused_by_key(tmp_path, key, value, message):
    with pytest.raises(InputError, match=message):
        load_arrays(tmp_path, DEMONSTRATIONS | {key: value})


def test_a_file_that_is_not_an_archive_is_refused(tmp_path):
    (tmp_path / "steps.npz").write_text("observations")
    with pytest.raises(InputError, match=r"not a readable \.npz file"):
        load_demonstrations(tmp_path / "steps.npz", build_spec())


def test_the_history_of_demonstrations_equals_that_of_a_rollout(tmp_path):
    rng = np.random.default_rng(0)
    episode_starts = np.arange(9) % 6 == 0
    arrays = {
        "observations.cell": rng.integers(1, 4, 9),
        "observations.position": rng.normal(size=(9, 2)),
        "actions.force": rng.uniform(0, 10, (9, 2)),
        "actions.gear": rng.integers(-1, 2, 9),
        "contexts.wind": np.zeros(9),
        "episode_starts": episode_starts,
    }
    spec = replace(build_spec(), history=4)
    unstacked = load_arrays(tmp_path, arrays)
    expected = []
    for obs, action, is_start in zip(unstacked.stacked_obs, unstacked.action, episode_starts, strict=True):
        if is_start:
            state = spec.frame_stack.init_state(())
        expected.append(spec.frame_stack.stack(obs, state))
        state = spec.frame_stack.advance_state(obs, state, action)
    np.testing.assert_allclose(load_arrays(tmp_path, arrays, spec).stacked_obs, expected, atol=1e-6)


def test_a_teacher_receives_the_observation_the_mask_and_the_context():
    def act(obs, action_masks, context):
        assert OBS_SPACE.contains(obs)
        return {"force": obs["position"] * 10 * context["wind"], "gear": action_masks.argmax() - 1}

    np.testing.assert_allclose(query_teacher(act, build_spec(), STEPS).action, [[0, -0.75, -0.5], [1, 1, 1]])


def test_a_teacher_observes_the_critic_only_keys_and_the_clone_does_not():
    spec = build_spec(spaces.Discrete(3)).with_critic_inputs(["cell"], {})
    steps = query_teacher(lambda obs: obs["cell"] - 1, spec, STEPS)
    assert jax.tree.map(np.ndarray.tolist, (steps.action, steps.stacked_obs)) == ([[0], [2]], [[0.5, 1], [2, 3]])


@pytest.mark.parametrize("result", [(np.array([0.5, -1]), None), (np.array([[0.5, -1]]), (0, 0)), (0.5, -1)])
def test_a_teacher_may_return_an_action_alone_or_with_a_state(result):
    steps = query_teacher(lambda obs: result, build_spec(spaces.Box(-1, 1, (2,))), STEPS)
    assert steps.action.tolist() == [[0.5, -1]] * 2


@pytest.mark.parametrize(
    ("teacher", "message"),
    [
        (lambda obs: {"force": [1, 2, 3], "gear": 0}, r"action.force is \[1, 2, 3\]; expected .* shape \(2,\)"),
        (lambda obs: {"force": [1, 2]}, "action.gear is missing"),
        (lambda obs: {"force": [1, 2], "gear": 0}, r"option 1 in row 0, .* only the options \[0\]"),
        (lambda obs: obs["speed"], "raised KeyError: 'speed'"),
    ],
)
def test_an_invalid_teacher_is_refused_with_the_cause(teacher, message):
    with pytest.raises(InputError, match=message):
        query_teacher(teacher, build_spec(), STEPS)
