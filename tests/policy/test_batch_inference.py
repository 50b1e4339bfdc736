import functools

import jax
import numpy as np
import pytest
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array
from untrained_families import compute_flat_actions, make_family, sample_steps

from manyways import Family, InputError

get_family = functools.cache(make_family)
OBS = np.ones((3, 3), np.float32)
LATENT = [1, 0, 0]


@pytest.mark.parametrize("case", ["masked", "narrow", "nested", "modulated"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_batch_has_the_actions_of_act(case, deterministic):
    family = get_family(case)
    spec = family.policy.spec
    steps = sample_steps(family, 11)
    observations = [step.obs for step in steps]
    if deterministic:  # covers both forms of a batch
        observations = concatenate(spec.obs.space, observations, create_empty_array(spec.obs.space, len(steps)))
    actions = family.act_batch(
        observations,
        np.array([step.latent for step in steps]),
        context={name: [step.context[name] for step in steps] for name in spec.context_names},
        mask=[step.mask for step in steps] if spec.masked else None,
        deterministic=deterministic,
        rng=np.random.default_rng(1),
    )
    assert batch_space(spec.actions.space, len(steps)).contains(actions)
    actual = np.column_stack(list(actions.values())) if case == "nested" else actions.reshape(len(steps), -1)
    np.testing.assert_allclose(actual, compute_flat_actions(family, steps, deterministic=deterministic), atol=1e-5)


def test_members_are_given_once_or_for_each_observation():
    family = get_family("modulated")
    family.add("left", [-1, 0])
    member = family.add("up", [0, 1])
    left, up = (family.act(OBS[0], name, deterministic=True) for name in ("left", "up"))
    assert np.abs(left - up).max() > 1e-3  # 100 times the tolerance below
    for latents, expected in [
        ("up", [up, up, up]),
        ([-1, 0], [left, left, left]),
        (["up", "left", "up"], [up, left, up]),
        (["left", member, [0, 1]], [left, up, up]),
    ]:
        np.testing.assert_allclose(family.act_batch(OBS, latents, deterministic=True), expected, atol=1e-5)


def test_a_nested_mask_applies_to_every_observation():
    family = get_family("nested")
    observations = [step.obs for step in sample_steps(family, 5)]
    mask = {"door": np.int8([0, 0, 1]), "fire": (np.int8([1, 0]), np.int8([0, 0, 0, 1])), "move": None}
    actions = family.act_batch(observations, LATENT, mask=mask)
    assert actions["door"].tolist() == [1] * 5
    assert actions["fire"].tolist() == [[0, 3]] * 5


def test_batch_sizes_up_to_a_power_of_two_share_one_compilation():
    family = make_family("modulated")
    compiled_function = family._action_function._compute_sample_and_mode
    compiled_function.clear_cache()  # other families of the same structure share it
    for batch_size in range(17, 33):
        assert family.act_batch(np.ones((batch_size, 3)), [0, 0]).shape == (batch_size, 2)
    assert compiled_function._cache_size() == 1


def test_families_that_differ_only_in_weights_share_one_compilation():
    family = get_family("modulated")
    other_family = Family(jax.tree.map(lambda leaf: leaf * 2, family.policy), {})
    functions = [item._action_function._compute_sample_and_mode for item in (family, other_family)]
    assert functions[0] is functions[1]
    assert not np.allclose(*(item.act(OBS[0], [1, 0], deterministic=True) for item in (family, other_family)))


def test_each_row_of_the_memory_follows_one_agent():
    family = get_family("recurrent")
    steps = sample_steps(family, 8)
    memory = family.init_memory(2)
    actions = []
    for index, step in enumerate(steps):
        if index == 3:  # the second agent starts a new episode
            memory[1] = 0
        action = family.act_batch([step.obs] * 2, step.latent, mask=step.mask, memory=memory, deterministic=True)
        actions.append(np.column_stack(list(action.values())))
    first, second = np.stack(actions, 1)
    np.testing.assert_allclose(first, compute_flat_actions(family, steps, deterministic=True), atol=1e-5)
    np.testing.assert_allclose(second[3:], compute_flat_actions(family, steps[3:], deterministic=True), atol=1e-5)
    assert np.abs(first[3] - second[3]).max() > 1e-3


def test_an_empty_batch_has_no_actions():
    assert get_family("modulated").act_batch([], [0, 0]).shape == (0, 2)


@pytest.mark.parametrize(
    ("case", "observations", "latents", "arguments", "message"),
    [
        ("narrow", OBS[0], LATENT, {}, "leading batch axis"),
        ("narrow", [OBS[0], OBS[0, :2]], LATENT, {}, r"expected numbers of shape \(3,\)"),
        ("narrow", OBS, [LATENT] * 2, {}, r"latents must have the shape \(3,\) for all observations or \(3, 3\)"),
        ("narrow", OBS, LATENT, {}, "needs context"),
        ("narrow", OBS, LATENT, {"context": {"g": [1, 2]}}, r"context\['g'\] must have the shape"),
        ("narrow", OBS * np.nan, LATENT, {"context": {"g": 9}}, "must be finite"),
        ("masked", OBS, LATENT, {}, "trained with action masks"),
        ("masked", OBS, LATENT, {"mask": np.eye(3, 5) * [[1], [0], [1]]}, "Observation 1: .* no legal action"),
        ("nested", {"z": [3], "eye": np.zeros((1, 26, 30, 3))}, LATENT, {}, "outside Discrete"),
        ("history", [], LATENT, {}, "history=3, so act_batch requires `memory`"),
        ("recurrent", OBS, [1, 0], {"memory": np.zeros((3, 32))}, r"float32 array of shape \(3, 32\); got float64"),
        ("recurrent", OBS, [1, 0], {"memory": [[0] * 32] * 3}, "memory must be a NumPy array"),
    ],
)
def test_invalid_input_is_rejected_by_name(case, observations, latents, arguments, message):
    with pytest.raises(InputError, match=message):
        get_family(case).act_batch(observations, latents, **arguments)
