"""The verdict after each way of changing a family's members, and its agreement with `eval` and the terminal."""

import copy
import io
import sys
from dataclasses import replace

import numpy as np
import pytest
from probes import SMALL_PPO, CounterEnv
from synthetic_episodes import SyntheticEvaluator, make_family, select_synthetic

import manyways
from manyways import InputError, Member
from manyways.cli.evaluation_output import print_comparison, print_evaluation
from manyways.cli.training_output import print_training_summary, suggest_target
from manyways.core.latents import Finite
from manyways.evaluation.selection import Selection
from manyways.evaluation.verdict import build_verdict
from manyways.policy.family import Family
from manyways.policy.policy import Policy

HEADLINE = "3 distinct members meet the quality floor of 0.9"
LATENTS = np.eye(6, dtype=np.float32)


@pytest.fixture
def family():
    """Latents 0 to 2 are members, 3 is below the floor, and 4 behaves like 0. Latent 5 was no candidate."""
    features = np.float32([[0], [10], [20], [30], [0], [0]])
    qualities = [1, 1, 1, 0.5, 1, 1]
    evaluator = SyntheticEvaluator(Finite(6), lambda latents: latents @ qualities, lambda latents: latents @ features)
    family = make_family(Finite(6))
    Selection.apply_to(select_synthetic(evaluator), family)
    family.summary["candidates"].pop()
    return family


def test_verdict_counts_the_selected_members_and_states_the_identification_episodes(family):
    verdict = build_verdict(family)
    assert verdict.headline == HEADLINE
    assert verdict.statements[0] == "A member is identified from one episode with an accuracy of over 99%."


@pytest.mark.parametrize(
    ("member", "expected_status"),
    [
        (Member(LATENTS[3]), "below_floor"),
        (Member(LATENTS[4]), "similar"),
        (Member(LATENTS[1]), "similar"),
        (Member(LATENTS[5]), "unmeasured"),
        (Member(LATENTS[5], quality=0.91, quality_margin=0.05, episodes=32), "undecided"),
        (Member(LATENTS[5], quality=0.99, quality_margin=0.05, episodes=32), "similar"),
        (Member(LATENTS[5], quality=1.5, quality_margin=0.05, episodes=32, measured_in="windy"), "other_env"),
    ],
)
def test_added_member_is_named_as_an_exception_and_is_not_counted(family, member, expected_status):
    family.members["added"] = member
    verdict = build_verdict(family)
    assert (verdict.headline, verdict.members["added"].status) == (HEADLINE, expected_status)
    assert any(statement.startswith("added: ") for statement in verdict.statements)


def test_removed_member_is_not_counted(family):
    del family.members["m1"]
    assert build_verdict(family).distinct_count == 2


class SucceedingEnv(CounterEnv):
    def step(self, action):
        obs, _, terminated, truncated, info = super().step(action)
        return (
            obs,
            float(np.ravel(action)[0] > 0),
            terminated,
            truncated,
            info | {"is_success": np.ravel(action)[0] > 0},
        )


def test_success_rate_is_that_of_the_last_steps():
    family = manyways.train(lambda: SucceedingEnv(1), steps=640, settings=SMALL_PPO, progress=False)
    (latent,) = manyways.evaluate(family, episodes=32, latents=1).latents
    assert 0 < latent.success_rate == latent.mean_return


def test_verdict_gives_the_range_of_success_rates(family):
    family.members = {name: replace(member, success_rate=0.8) for name, member in family.members.items()}
    family.members["m1"] = replace(family.members["m1"], success_rate=1.0)
    assert "The members succeed in 80% to 100% of their episodes." in build_verdict(family).statements


@pytest.fixture(scope="module")
def evaluation(cartpole_run):
    return manyways.evaluate(cartpole_run)


def test_eval_agrees_with_the_stored_verdict(cartpole_run, evaluation):
    assert evaluation.verdict.headline == build_verdict(manyways.load(cartpole_run)).headline


def test_eval_accepts_a_floor_of_zero(cartpole_run):
    assert manyways.evaluate(cartpole_run, floor=0, episodes=4, latents=2).floor == 0


def test_compare_gives_finite_families_of_unequal_size_the_same_number_of_latents(cartpole_run):
    trained = manyways.load(cartpole_run)
    families = [
        Family(
            Policy.initialize(replace(trained.policy.spec, latents=Finite(size)), None), trained.config, {"steps": 1}
        )
        for size in (2, 3)
    ]
    assert [len(result.latents) for result in manyways.compare(families, episodes=2)] == [2, 2]


def test_member_adapted_in_another_environment_is_not_counted(cartpole_run):
    family = manyways.load(cartpole_run)
    headline = build_verdict(family).headline
    manyways.adapt(family, env="cartpole/left", name="left", budget=2, episodes=4)
    verdict = build_verdict(family)
    assert (verdict.headline, verdict.members["left"].reason) == (headline, "measured in cartpole/left only")


def test_select_that_finds_nothing_raises_and_leaves_the_family_unchanged(cartpole_run):
    family = manyways.load(cartpole_run)
    family.policy = Policy.initialize(family.policy.spec, None)
    members, summary = dict(family.members), copy.deepcopy(family.summary)
    with pytest.raises(InputError, match="members are unchanged"):
        manyways.select(family, episodes=200)
    assert (family.members, family.summary) == (members, summary)


def test_select_with_other_features_keeps_the_feature_map_and_announces_moved_names(cartpole_run):
    family = manyways.load(cartpole_run)
    feature_map = family.feature_map
    family.members = {"m1": Member(np.full(family.latents.size, 0.01, np.float32))}
    with pytest.warns(UserWarning, match="other latents: m1"):
        manyways.select(family, 2, features=[0], episodes=1000)
    assert family.feature_map is feature_map is not None


def test_suggested_target_is_in_range(cartpole_run):
    family = manyways.load(cartpole_run)
    name, value = suggest_target(family).split("=")
    low, high = family.feature_ranges[name]
    assert low < float(value) < high


def test_output_states_the_verdict_in_cp1252(cartpole_run, evaluation, monkeypatch):
    stdout = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stdout)
    print_training_summary(manyways.load(cartpole_run))
    print_evaluation("a", evaluation)
    print_comparison([("a", evaluation), ("b", evaluation)])
    assert stdout.buffer.getvalue().decode("cp1252").count(evaluation.verdict.headline) == 2
