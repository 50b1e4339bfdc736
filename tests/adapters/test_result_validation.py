"""What a Python environment returns is used exactly, or rejected with the name of the field."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from probes import CounterEnv

from manyways import InputError
from manyways.adapters.features import FeatureReader
from manyways.adapters.from_gymnasium import GymnasiumAdapter
from manyways.adapters.from_pettingzoo import PettingZooAdapter
from manyways.adapters.sync_vector_env import PythonEnvSource
from manyways.builders.run_spec import build_run_spec
from manyways.core.env import Spec
from manyways.core.observation_layout import ObsLayout

BOX = spaces.Box(-np.inf, np.inf, (2,))
IMAGE = spaces.Box(0, 255, (2, 3, 1), np.uint8)
VALID_STEP = {"obs": np.float32([1, 2]), "reward": 1.0, "terminated": False, "truncated": False, "info": {}}
SCALARS = st.none() | st.booleans() | st.integers(-3, 3) | st.floats(-3, 3, width=32) | st.sampled_from(["", "1", 1j])
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.lists(SCALARS, max_size=3).map(np.array) | st.just({"a": 1})


class ScriptedEnv(gymnasium.Env):
    observation_space = BOX
    action_space = spaces.Discrete(2)

    def __init__(self, fields=None):
        self.fields = VALID_STEP | (fields or {})

    def reset(self, *, seed=None, options=None):
        return self.fields["obs"], self.fields["info"]

    def step(self, action):
        return tuple(self.fields.values())


class ScriptedParallelEnv:
    """The second agent returns `fields`."""

    agents = possible_agents = ("a", "b")

    def __init__(self, fields):
        self.fields = VALID_STEP | fields

    def step(self, actions):
        return tuple({"a": VALID_STEP[name], "b": value} for name, value in self.fields.items())


def make_adapter(adapter_class, envs, agents=1):
    source = PythonEnvSource("env", ScriptedEnv, FeatureReader(None), {})
    return adapter_class(source, Spec(BOX, spaces.Discrete(2), agents=agents), envs)


def step_gymnasium(fields):
    adapter = make_adapter(GymnasiumAdapter, [ScriptedEnv(), ScriptedEnv(fields)])
    return adapter.step(np.zeros((2, 1), int), np.ones((2, 1), bool))


def step_pettingzoo(fields):
    adapter = make_adapter(PettingZooAdapter, [ScriptedParallelEnv(fields)], agents=2)
    return adapter.step(np.zeros((1, 2), int), np.ones((1, 2), bool))


@pytest.mark.parametrize("step", [step_gymnasium, step_pettingzoo])
@settings(max_examples=200)
@given(field=st.sampled_from(list(VALID_STEP)), value=VALUES)
def test_step_value_is_used_exactly_or_rejected_by_name(step, field, value):
    try:
        view, outcome = step({field: value})
    except InputError as error:
        assert field in str(error) and "failed in" not in str(error)
        return
    if field == "info":
        assert isinstance(value, dict)
        return
    actual = view.obs if field == "obs" else getattr(outcome, field)
    assert actual.reshape(2, -1)[1].tolist() == np.ravel(value).tolist()


@given(field=st.sampled_from(["obs", "info"]), value=VALUES)
def test_reset_value_is_used_exactly_or_rejected_by_name(field, value):
    adapter = make_adapter(GymnasiumAdapter, [ScriptedEnv({field: value})])
    try:
        view = adapter.reset(np.arange(1), np.arange(1), {})
    except InputError as error:
        assert field in str(error) and "failed in" not in str(error)
        return
    assert isinstance(value, dict) if field == "info" else view.obs.ravel().tolist() == np.ravel(value).tolist()


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Discrete(2), 2, r"value 2, which is outside Discrete\(2\)"),
        (spaces.Discrete(2, start=1), 0, "value 0"),
        (spaces.MultiDiscrete([3, 3]), [1, 1.5], "value 1.5"),
        (IMAGE, np.full((2, 3, 1), 0.5), "value 0.5"),
        (IMAGE, np.full((2, 3, 1), 256), "value 256"),
        (IMAGE, np.zeros((1, 3, 2), np.uint8), r"shape \(1, 3, 2\); expected numbers of shape \(2, 3, 1\)"),
        (spaces.Dict(inner=BOX), {}, "requires the entry 'inner'"),
    ],
)
def test_observation_that_flattening_would_change_is_rejected_with_its_key(space, value, message):
    with pytest.raises(InputError, match=rf"observation\['key'\] .*{message}"):
        ObsLayout.from_space(spaces.Dict(key=space), "observation").flatten({"key": value})


def test_final_observation_may_be_outside_its_space():
    layout = ObsLayout.from_space(spaces.Tuple([spaces.Discrete(2), IMAGE]), "observation")
    observations = [(1, np.full((2, 3, 1), 7.0)), (2, np.full((2, 3, 1), 300.0))]
    flat = layout.flatten_sequence(observations, np.array([False, True]))
    assert flat[:, :3].tolist() == [[0, 1, 7], [0, 0, 255]]


def test_fractions_in_an_integer_box_are_retained():
    layout = ObsLayout.from_space(spaces.Box(0, 9, (2,), np.int64), "observation")
    assert layout.flatten([0.5, 12]).tolist() == [0.5, 12]


def test_success_flag_is_read_from_info():
    successes = [
        step_gymnasium({"info": info}).outcome.success[1, 0] for info in ({"is_success": True}, {"success": 0})
    ]
    assert successes == [1, 0]
    assert np.isnan(step_gymnasium({"info": {"success": "maybe"}}).outcome.success).all()


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"reset": lambda self: np.zeros(2)}, "`reset` must accept `seed`"),
        ({"reset": lambda self, seed: np.zeros(2)}, r"`reset` must return \(obs, info\)"),
        ({"step": lambda self, action: (np.zeros(2), 0, False, {})}, "`step` must return .* got 4 values"),
    ],
)
def test_old_gym_api_is_named(methods, message):
    for name, method in methods.items():
        method.__qualname__ = name
    with pytest.raises(InputError, match=f"{message}.*old Gym API"):
        build_run_spec(type("OldEnv", (CounterEnv,), methods), {})
