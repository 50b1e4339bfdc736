import functools
import operator
import os

import jax.numpy as jnp
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from hypothesis import given, settings
from hypothesis import strategies as st

import manyways
from manyways import Family, InputError, Sphere
from manyways.core.action_layout import ActionLayout
from manyways.core.observation_layout import ObsLayout
from manyways.core.space_layout import iterate_leaf_spaces
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec

LEAVES = st.sampled_from(
    [
        spaces.Discrete(3, start=-1),
        spaces.Discrete(1),
        spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[0, 5], [-2, 1]]),
        spaces.MultiBinary(3),
        spaces.Box(np.float32([0, -2]), np.float32([5, 2])),
        spaces.Box(-0.1, 0.3, (2, 2), np.float64),
        spaces.Box(np.float32([1, 0, -np.inf]), np.float32([1, np.inf, np.inf])),
        spaces.Box(0, 9, (2,), np.int32),
        spaces.Box(0, 1, ()),
    ]
)
NESTED = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, min_size=1, max_size=3).flatmap(
        lambda parts: st.sampled_from([spaces.Tuple(parts), spaces.Dict(list(zip("zam", parts, strict=False)))])
    ),
    max_leaves=4,
)


@given(NESTED, st.integers(0, 100))
def test_every_raw_action_decodes_into_its_space(space, seed):
    layout = ActionLayout.from_space(space, "action")
    rng = np.random.default_rng(seed)
    raw = np.concatenate([rng.integers(np.array(layout.choices, int)), rng.normal(0, 2, layout.continuous)])
    action = layout.decode(raw.astype(np.float32))
    assert space.contains(action)
    assert layout.space == space


@given(NESTED)
def test_a_stored_layout_flattens_as_gymnasium_does(space):
    layout = ObsLayout(ObsLayout.from_space(space, "observation").text)
    obs = space.sample()
    np.testing.assert_allclose(layout.flatten(obs), spaces.flatten(space, obs), rtol=1e-6)
    batch = concatenate(space, [obs], create_empty_array(space, 1))
    np.testing.assert_array_equal(layout.flatten_batch(batch, np)[0], layout.flatten(obs))
    assert len(layout.names) == len(layout.in_unit_range) == layout.size


def test_each_dimension_maps_onto_its_own_bounds_in_numpy_and_jax():
    layout = ActionLayout.from_space(spaces.Box(np.float32([0, -2]), np.float32([5, 2])), "action")
    raw = np.float32([[-1, 1], [0, 0.5], [3, -3]])
    assert layout.decode(raw).tolist() == layout.decode(jnp.asarray(raw)).tolist() == [[0, 2], [2.5, 1], [5, -2]]


def test_an_unsupported_space_is_rejected_with_its_path():
    space = spaces.Dict({"body": spaces.Tuple([spaces.Discrete(2), spaces.Text(5)])})
    with pytest.raises(InputError, match=r"observation\.body\[1\] is a Text space"):
        ObsLayout.from_space(space, "observation")


def test_only_a_three_axis_uint8_box_is_an_image():
    assert ObsLayout.from_space(spaces.Box(0, 255, (128,), np.uint8), "observation").images == ()
    mixed_space = spaces.Dict([("speed", spaces.Box(0, 1, (2,))), ("eye", spaces.Box(0, 255, (8, 8, 3), np.uint8))])
    assert ObsLayout.from_space(mixed_space, "observation").images == ((2, (8, 8, 3)),)


@settings(max_examples=int(os.environ.get("SPACE_EXAMPLES", "8")))
@given(NESTED, NESTED, st.integers(1, 2))
def test_actions_stay_in_their_space_through_saving_loading_and_export(
    tmp_path_factory, obs_space, action_space, history
):
    directory = tmp_path_factory.mktemp("spaces")
    layouts = (ObsLayout.from_space(obs_space, "obs"), ActionLayout.from_space(action_space, "action"))
    policy_spec = PolicySpec(*layouts, Sphere(), NetworkSettings(width=4, head_gain=3), history=history)
    family = Family(Policy.initialize(policy_spec, np.random.default_rng(0)), {})
    loaded = manyways.load(family.save(directory / "f.safetensors"))
    latent = family.sample(1, 0)
    session = onnxruntime.InferenceSession(manyways.export(loaded, directory / "f.onnx"))
    for seed in range(5):
        obs_space.seed(seed)
        obs = obs_space.sample()
        noise = np.random.default_rng(seed).random((1, family.policy.noise_size), np.float32)
        action, loaded_action = (
            source.agent(latent[0], np.random.default_rng(seed)).act(obs) for source in (family, loaded)
        )
        assert action_space.contains(action)
        np.testing.assert_equal(loaded_action, action)
        inputs = {"obs": np.float32([spaces.flatten(obs_space, obs)]), "latent": latent, "noise": noise}
        inputs |= {"memory": np.zeros((1, policy_spec.frame_stack.memory_size), np.float32)} if history > 1 else {}
        parts = [
            np.ravel(functools.reduce(operator.getitem, keys, action)) for keys, _ in iterate_leaf_spaces(action_space)
        ]
        np.testing.assert_allclose(session.run(["action"], inputs)[0].ravel(), np.hstack(parts), rtol=1e-4, atol=1e-4)
