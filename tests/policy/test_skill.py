import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from untrained_families import add_skill_calibration, compute_flat_actions, make_family, sample_steps

from manyways import Family, InputError
from manyways.core.action_layout import ActionLayout
from manyways.core.transition import PolicyInputs
from manyways.policy.distribution import Distribution
from manyways.policy.skill import SkillCalibration

OBS = np.ones(3, np.float32)
LATENT = [1, 0]


@functools.cache
def get_calibrated_family(case):
    return add_skill_calibration(make_family(case))


def build_distribution(handicap):
    """Logits of 4, 2 and 0, an illegal fourth option, and a Gaussian with a mean of 0.8 and a std of 0.2."""
    actions = ActionLayout.from_space(spaces.Tuple([spaces.Discrete(4), spaces.Box(-1, 1, (1,))]), "action")
    mask = np.array([True, True, True, False])
    arrays = np.float32([4, 2, 0, 9]), mask, np.float32([0.8]), np.log(np.float32([0.2]))
    return jax.jit(lambda: Distribution.build(actions, *arrays, squash=False).with_handicap(jnp.float32(handicap)))()


@pytest.mark.parametrize(
    ("handicap", "odds", "mean", "variance"),
    [(0, np.exp([4, 2, 0]), 0.8, 0.04), (0.5, np.exp([2, 1, 0]), 0.4, 0.01 + 0.25), (1, np.ones(3), 0, 1 / 3)],
)
def test_a_handicap_blends_towards_the_random_policy_over_legal_actions(handicap, odds, mean, variance):
    distribution = build_distribution(handicap)
    np.testing.assert_allclose(np.exp(distribution.log_probs[0]), [*odds / odds.sum(), 0], atol=1e-6)
    np.testing.assert_allclose([distribution.mean[0], np.exp(2 * distribution.log_std[0])], [mean, variance], atol=1e-6)


@pytest.mark.parametrize(
    ("latent", "skill", "expected"),
    [
        ([1, 0], 0.25, 0.75),
        ([-1, 0], 0.33, 0.335),
        ([0, 0.5], 0.2, 0.6),  # equidistant from both calibrated latents
        ([0.5, 0], 0, (81 + 0.5) / 82),  # three times as far from the second, which has 1/81 of the weight
        ([1, 0], 1, 0),
    ],
)
def test_handicaps_are_interpolated_between_levels_and_latents(latent, skill, expected):
    handicap = get_calibrated_family("modulated").compute_handicap(np.float32(latent), skill)
    assert handicap == pytest.approx(expected, abs=1e-6)


def test_full_skill_is_the_unchanged_member_and_needs_no_calibration():
    family = make_family("modulated")
    expected = family.act(OBS, LATENT, rng=np.random.default_rng(0))
    np.testing.assert_array_equal(family.act(OBS, LATENT, skill=1, rng=np.random.default_rng(0)), expected)


def test_a_batch_has_the_actions_of_act_at_a_skill_for_each_observation():
    family = get_calibrated_family("modulated")
    steps = sample_steps(family, 11)
    skills = np.linspace(0, 1, len(steps))
    observations, latents, *_ = map(list, zip(*steps, strict=True))
    actions = family.act_batch(observations, latents, skill=skills, rng=np.random.default_rng(1))
    np.testing.assert_allclose(
        actions, compute_flat_actions(family, steps, deterministic=False, skill=skills), atol=1e-5
    )
    assert np.abs(actions - compute_flat_actions(family, steps, deterministic=False)).max() > 0.1


def test_opponents_play_at_their_default_skill_on_the_host_and_compiled():
    family = get_calibrated_family("modulated")
    opponents = family.copy_with_default_skill(0.3)
    expected = family.act(OBS, LATENT, skill=0.3, rng=np.random.default_rng(0))
    np.testing.assert_array_equal(opponents.agent(LATENT, np.random.default_rng(0)).act(OBS), expected)
    noise = np.random.default_rng(0).random((1, family.policy.noise_size), np.float32)
    inputs = PolicyInputs(OBS[None], np.float32([LATENT]), np.zeros((1, 0), np.float32), None)
    action, _, _ = jax.jit(lambda policy, inputs: policy.act(inputs, None, noise))(opponents.behavior_policy, inputs)
    np.testing.assert_allclose(np.clip(action[0], -1, 1), expected, atol=1e-5)
    assert family.behavior_policy is family.policy


@pytest.mark.parametrize("skill", [-0.1, 50, float("nan"), "0.5", True, [0.5], [[0.5], 1]])
def test_an_invalid_skill_is_rejected(skill):
    with pytest.raises(InputError, match="skill must be a number from 0"):
        get_calibrated_family("modulated").agent(LATENT, skill=skill)


def test_a_batch_rejects_skills_of_another_length():
    with pytest.raises(InputError, match=r"skill must be one number, or have the shape \(3,\); got \(2,\)"):
        get_calibrated_family("modulated").act_batch(np.ones((3, 3)), LATENT, skill=[1, 1])


def test_a_deterministic_action_rejects_a_lower_skill():
    with pytest.raises(InputError, match="requires deterministic=False"):
        get_calibrated_family("modulated").act(OBS, LATENT, skill=0.5, deterministic=True)


def test_new_weights_discard_the_calibration():
    family = add_skill_calibration(make_family("modulated"))
    family.policy = jax.tree.map(lambda leaf: leaf * 2, family.policy)
    with pytest.raises(InputError, match="manyways calibrate RUN"):
        family.agent(LATENT, skill=0.5)


def test_the_calibration_is_saved_with_the_family(tmp_path):
    family = add_skill_calibration(make_family("modulated"))
    loaded = Family.load(family.save(tmp_path / "family.safetensors"))
    assert loaded.skill_calibration.to_stored() == family.skill_calibration.to_stored()


@pytest.mark.parametrize("handicaps", [[[2.0] * 21] * 2, [[0.5] * 20] * 2, [[0.5] * 21]])
def test_a_stored_calibration_with_invalid_handicaps_is_rejected(handicaps):
    stored = get_calibrated_family("modulated").skill_calibration.to_stored()
    with pytest.raises(ValueError, match=r"handicaps from 0 to 1|cannot reshape"):
        SkillCalibration.from_stored(stored.model_copy(update={"handicaps": handicaps}), 2)
