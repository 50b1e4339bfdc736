import json
from functools import cached_property

import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium import spaces
from typer.testing import CliRunner
from untrained_families import add_skill_calibration

import manyways
from manyways import Env, Family, Finite, InputError, Outcome, Spec, View
from manyways.builders.run_spec import build_run_spec
from manyways.cli import app
from manyways.core.config_base import Settings
from manyways.evaluation.evaluator import Evaluator
from manyways.evaluation.skill_calibration import fit_return_curve, sample_handicaps
from manyways.policy.network import NetworkSettings
from manyways.policy.policy import Policy, PolicySpec

REWARDS = np.float32([1, 1, 0.4, 0])
# Each member prefers one of the two optimal arms, and the second is three times as confident.
MEMBER_LOGITS = np.float32([[6, 3, 1, 0], [9, 18, 3, 0]])


class RankedBandit(Settings, Env):
    """Each agent receives the reward of the arm that agent 0 pulls."""

    agents: int = 1

    @cached_property
    def spec(self):
        return Spec(spaces.Box(0, 1, (1,)), spaces.Discrete(4), self.agents, max_steps=1, rewards="individual")

    def reset(self, key, context):
        return jnp.zeros(())

    def view(self, state):
        return View(jnp.ones((self.agents, 1)), jnp.ones(self.agents, bool))

    def step(self, state, action, noise, context):
        reward = jnp.full(self.agents, jnp.asarray(REWARDS)[action[0]])
        return state, Outcome(reward, jnp.ones(self.agents, bool), jnp.zeros((self.agents, 0)))


ENV = f"{__file__}:RankedBandit"


def make_bandit_family(logits=MEMBER_LOGITS, anchored=True):
    run_spec = build_run_spec(ENV, {})
    network = NetworkSettings(kind="concatenation", width=4, member_heads=True)
    spec = PolicySpec(run_spec.task.obs, run_spec.task.actions, Finite(2, anchored), network)
    policy = Policy.initialize(spec, np.random.default_rng(0))
    policy.actor.network.head.weight[:] = 0
    policy.actor.network.head.bias[:] = np.ravel(logits)
    family = Family(policy, run_spec.config.as_dict(), {"episode_length": 1, "steps": 0})
    family.add("first", [1, 0])
    family.add("second", [0, 1])
    return family


def sample_arm_frequencies(family, member, skill):
    arms = family.act_batch(np.ones((2**14, 1)), member, skill=skill, rng=np.random.default_rng(0))
    return np.bincount(arms, minlength=len(REWARDS)) / len(arms)


def measure_quality(family, member, skill, reference="first"):
    gains = [
        sample_arm_frequencies(family, *case) @ REWARDS - REWARDS.mean() for case in [(member, skill), (reference, 1)]
    ]
    return gains[0] / gains[1]


@pytest.fixture(scope="module")
def calibrated_run(tmp_path_factory):
    """The path of a family that the command line has calibrated, and the command's JSON output."""
    path = make_bandit_family().save(tmp_path_factory.mktemp("skill") / "family.safetensors")
    result = CliRunner().invoke(app, ["calibrate", str(path), "--env", ENV, "--json"], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return path, json.loads(result.stdout)


@pytest.mark.parametrize("member", ["first", "second"])
@pytest.mark.parametrize("skill", [0.25, 0.5, 0.75])
def test_a_member_has_the_requested_quality(calibrated_run, member, skill):
    assert measure_quality(manyways.load(calibrated_run[0]), member, skill) == pytest.approx(skill, abs=0.07)


def test_an_uncalibrated_handicap_misses_the_requested_quality():
    assert measure_quality(add_skill_calibration(make_bandit_family()), "second", 0.25) > 0.9


def test_a_weaker_member_keeps_its_ranking_of_the_actions(calibrated_run):
    family = manyways.load(calibrated_run[0])
    for member, logits in zip(family.members, MEMBER_LOGITS, strict=True):
        np.testing.assert_array_equal(sample_arm_frequencies(family, member, 0.5).argsort(), logits.argsort())


def test_the_json_output_has_the_range_and_margin_of_each_member(calibrated_run):
    members = calibrated_run[1]["members"]
    assert list(members) == ["first", "second"]
    for result in members.values():
        assert (result["lowest_quality"], result["highest_quality"]) == pytest.approx((0, 1), abs=0.15)
        assert 0.02 < result["margin"] < 0.05


def test_a_family_without_an_anchor_is_measured_against_its_best_latent(tmp_path):
    path = make_bandit_family([[1, 1, 0, 0], [6, 3, 1, 0]], anchored=False).save(tmp_path / "family.safetensors")
    manyways.calibrate_skill(path, env=ENV)
    family = manyways.load(path)
    assert measure_quality(family, "second", 0.5, reference="second") == pytest.approx(0.5, abs=0.07)
    assert family.compute_handicap(family.latent("first"), 0.75) == pytest.approx(0)  # above its own quality of 0.47


def test_a_family_no_better_than_random_is_not_calibrated():
    family = make_bandit_family(-MEMBER_LOGITS)
    with pytest.raises(InputError, match="not significantly better than a random policy"):
        manyways.calibrate_skill(family, env=ENV)
    assert family.skill_calibration is None


def test_too_few_episodes_give_a_warning():
    with pytest.warns(UserWarning, match="With 400 episodes for each latent, .* Raise `episodes`"):
        manyways.calibrate_skill(make_bandit_family(), env=ENV, episodes=400)


def test_others_play_at_others_skill(calibrated_run):
    path, _ = calibrated_run
    overrides = {"env_args": {"agents": 2}, "agents": "agent_1", "others": str(path), "others_skill": 0.5}
    with Evaluator(build_run_spec(ENV, overrides).task, manyways.load(path).policy) as evaluator:
        mean_return = evaluator.evaluate_random_policy(4096, (0,)).returns.mean()
    assert mean_return == pytest.approx((1 + REWARDS.mean()) / 2, abs=0.04)


@pytest.mark.parametrize(("others", "message"), [("random", "to be a trained family"), (None, "requires --others RUN")])
def test_others_skill_requires_a_family(others, message):
    with pytest.raises(InputError, match=message):
        build_run_spec("soccer", {"agents": "agent_1", "others": others, "others_skill": 0.5})


@pytest.mark.parametrize(
    "compute_return",
    [lambda handicap: 1 / (1 + (handicap / 0.08) ** 4), lambda handicap: np.tanh(30 * (1 - handicap))],
    ids=["fails at a small handicap", "fails at a large handicap"],
)
def test_adaptive_rounds_invert_a_steep_noisy_curve(compute_return):
    rng = np.random.default_rng(0)
    handicaps = returns = np.zeros(0)
    curve = None
    for round_size in (32, 32, 64, 128, 256, 512):
        new_handicaps = sample_handicaps(curve, round_size, rng)
        handicaps = np.append(handicaps, new_handicaps)
        returns = np.append(returns, rng.normal(compute_return(new_handicaps), 0.25))
        curve = fit_return_curve(handicaps, returns)
    targets = np.array([0.25, 0.5, 0.75])
    np.testing.assert_allclose(compute_return(curve.find_handicaps(targets)), targets, atol=0.04)
