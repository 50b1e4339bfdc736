"""Member selection, on synthetic episodes."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from synthetic_episodes import SyntheticEvaluator, make_family, select_synthetic

from manyways import InputError, Member, Sphere
from manyways.core.episode_log import EpisodeLog
from manyways.core.latents import Ball, Finite
from manyways.evaluation.distinct_subset import FeatureExtreme
from manyways.evaluation.selection import parse_feature_extremes, select_after_training

SPHERE = Sphere(3, 0.2)


@pytest.fixture
def family():
    return make_family(SPHERE, {"old": Member(np.float32([1, 0, 0])), "m1": Member(np.float32([0, 0, -1]), kept=True)})


def get_latents(selection):
    return np.array([member.latent for member in selection.members.values()])


def test_family_is_not_modified(family):
    members = dict(family.members)
    select_synthetic(SyntheticEvaluator(SPHERE), family)
    assert family.members == members
    assert family.summary == {}


def test_pinned_member_keeps_its_name_and_others_get_unused_names(family):
    members = select_synthetic(SyntheticEvaluator(SPHERE), family, count=3).members
    assert {name: member.kept for name, member in members.items()} == {"m1": True, "m2": False, "m3": False}
    assert members["m1"].latent.tolist() == [0, 0, -1]


def test_latents_below_the_floor_are_rejected(family):
    evaluator = SyntheticEvaluator(SPHERE, lambda latents: np.where(latents[:, 2] <= 0, 1, 0.8))
    assert [member.quality for member in select_synthetic(evaluator, family, count=4).members.values()] == [1] * 4


def test_floor_is_relative_to_the_best_latent_if_the_anchor_is_weak(family):
    evaluator = SyntheticEvaluator(SPHERE, lambda latents: np.where(latents[:, 2] < 0, 20, 10))
    selection = select_synthetic(evaluator, family, count=4)
    assert selection.summary["anchor_fell_behind"]
    assert [member.mean_return for member in selection.members.values()] == [20] * 4


def test_only_pinned_members_remain_if_nothing_was_learned(family):
    selection = select_synthetic(SyntheticEvaluator(SPHERE, lambda latents: np.zeros(len(latents))), family)
    assert not selection.summary["learned"]
    assert list(selection.members) == ["m1"]


def test_unknown_feature_name_raises():
    with pytest.raises(InputError, match="speed"):
        parse_feature_extremes(["x"], highest=["speed"], lowest=[])


@pytest.mark.parametrize("noise", [{"return_std": 0.15}, {"has_failures": True}])
def test_95_percent_of_members_meet_the_floor_although_half_of_the_candidates_miss_it(noise):
    qualities = np.float32([1, 0.99, 0.98, 0.96, 0.89, 0.88, 0.87, 0.85])
    evaluator = SyntheticEvaluator(Finite(8), lambda latents: latents @ qualities, **noise)
    latents = np.concatenate([get_latents(select_synthetic(evaluator, count=8, seed=seed)) for seed in range(20)])
    selected_qualities = (latents @ qualities)[latents[:, 0] == 0]
    assert np.mean(selected_qualities >= 0.9) >= 0.95
    assert len(selected_qualities) >= 0.8 * 3 * 20


def test_episodes_go_to_the_undecided_candidate():
    evaluator = SyntheticEvaluator(Finite(4), lambda latents: latents @ [1, 1, 0.5, 0.92], return_std=0.08)
    _, good, poor, close = select_synthetic(evaluator).summary["candidates"]
    assert (good["status"], poor["status"]) == ("confirmed", "below_floor")
    assert close["episodes"] > 2 * max(good["episodes"], poor["episodes"])


def test_every_finite_latent_is_a_candidate_with_a_reason_whatever_the_count():
    selection = select_synthetic(SyntheticEvaluator(Finite(8)), count=2)
    reasons = [candidate["reason"] for candidate in selection.summary["candidates"] if not candidate["selected"]]
    assert len(selection.members) == 2
    assert len(reasons) == 6
    assert all("requested number" in reason for reason in reasons)


def test_ball_candidate_that_fails_moves_toward_the_anchor(monkeypatch):
    monkeypatch.setattr("manyways.evaluation.screening.calibrate_features", lambda *arguments: None)
    evaluator = SyntheticEvaluator(
        Ball(2), lambda latents: 1 - 0.8 * (latents**2).sum(1), lambda latents: 30 * latents, return_std=0.03
    )
    latents = get_latents(select_synthetic(evaluator, count=4))
    assert len(latents) == 4
    assert (evaluator.get_quality(latents) >= 0.9).all()
    assert (evaluator.get_quality(latents) <= 0.97).all()


def test_ball_reuses_a_stored_feature_map_and_gives_six_members_near_the_floor():
    evaluator = SyntheticEvaluator(Ball(1), lambda latents: 1 - 0.3 * latents[:, 0] ** 2, lambda z: 20 * z, 0.03)
    feature_map = select_synthetic(evaluator, episodes=1000).feature_map
    selection = select_synthetic(evaluator, episodes=1000, feature_map=feature_map)
    assert selection.feature_map is feature_map
    assert len(selection.members) == 6
    assert np.ptp(get_latents(selection)) > 0.75 * 2 * np.sqrt(0.1 / 0.3)


@pytest.mark.parametrize(("progress", "expect_reuse"), [(0.9, True), (0.5, False)])
def test_feature_map_reuses_only_the_last_episodes_of_training(progress, expect_reuse):
    space = Ball(1)
    evaluator = SyntheticEvaluator(space, lambda latents: 1 - 0.3 * latents[:, 0] ** 2, lambda z: 20 * z, 0.03)
    family = make_family(space, steps=300_000, seconds=100, episode_length=100)
    family.config |= {"learner": "ppo", "ppo": {"anneal": True}}
    latents = space.sample(2048, np.random.default_rng(0))
    log = EpisodeLog(latents, evaluator.get_quality(latents), 20 * latents, np.full(2048, progress), 0)
    selection = select_after_training(family, evaluator, episode_log=log)
    assert (selection.feature_map.episode_count == 2048) == expect_reuse
    assert len(selection.members) == 6


def test_named_feature_that_drifted_at_the_end_of_training_is_mapped_as_it_is_now():
    space = Ball(1)
    evaluator = SyntheticEvaluator(space, get_features=lambda z: 20 * z, return_std=0.03)
    family = make_family(space, steps=1_000_000, seconds=100, episode_length=100)
    family.config |= {"features": ["x0"], "ppo": {"anneal": True}}
    latents = space.sample(2048, np.random.default_rng(0))
    log = EpisodeLog(latents, np.ones(2048), 20 * latents + 5, np.full(2048, 0.9), 0)
    feature_map = select_after_training(family, evaluator, episode_log=log).feature_map
    assert feature_map.predict_features(space.anchor)["x0"] == pytest.approx(0, abs=0.5)


def test_styles_with_longer_episodes_than_the_anchor_leave_a_budget_for_members():
    class LongerStylesEvaluator(SyntheticEvaluator):
        def evaluate_from_starts(self, assignments, *arguments, **options):
            self.episode_length = 300 if assignments.latent.any() else 100
            return super().evaluate_from_starts(assignments, *arguments, **options)

    evaluator = LongerStylesEvaluator(Ball(1), get_features=lambda z: 20 * z, return_std=0.02)
    family = make_family(Ball(1), steps=2_000_000, seconds=100, episode_length=100)
    assert len(select_after_training(family, evaluator).members) == 6


def test_selection_does_not_start_if_its_time_limit_cannot_measure_the_anchor():
    evaluator = SyntheticEvaluator(SPHERE, episode_length=80)
    family = make_family(SPHERE, steps=3300, seconds=120, episode_length=80)
    assert list(select_after_training(family, evaluator, None, 18).members) == ["anchor"]
    assert evaluator.episode_count == 0


def test_requested_extremes_that_do_not_differ_count_as_one_member():
    evaluator = SyntheticEvaluator(SPHERE, get_features=lambda latents: 0.3 * latents[:, :1])
    selection = select_synthetic(evaluator, extremes=[FeatureExtreme(0, 1), FeatureExtreme(0, -1)])
    statuses = [candidate["status"] for candidate in selection.summary["candidates"] if candidate["selected"]]
    assert sorted(statuses) == ["confirmed", "similar"]


def test_repeatable_differences_that_are_too_small_to_see_give_one_member():
    evaluator = SyntheticEvaluator(SPHERE, get_features=lambda latents: 0.04 * latents, feature_std=1e-3, step_std=0.5)
    assert list(select_synthetic(evaluator).members) == ["anchor"]


def test_short_episodes_give_six_members_that_one_episode_does_not_identify():
    evaluator = SyntheticEvaluator(SPHERE, get_features=lambda latents: 0.8 * latents, episode_length=10)
    selection = select_synthetic(evaluator, episodes=8000)
    assert (len(selection.members), selection.summary["identification_episodes"]) == (6, 30)
    assert len(select_synthetic(evaluator, episodes=8000, identification_episodes=1).members) == 1


def test_same_seed_selects_the_same_members():
    first, second = (select_synthetic(SyntheticEvaluator(SPHERE, return_std=0.1)) for _ in range(2))
    assert first.summary["candidates"] == second.summary["candidates"]


def select_with_clock(monkeypatch, steps, episode_length, step_seconds, time_limit=None):
    """Select after `steps` of training. Only steps advance the clock. Return the selection and its step count."""
    evaluator = SyntheticEvaluator(SPHERE, return_std=0.05, episode_length=episode_length)
    clock = SimpleNamespace(perf_counter=lambda: evaluator.episode_count * episode_length * step_seconds)
    monkeypatch.setattr("manyways.evaluation.selection_budget.time", clock)
    family = make_family(SPHERE, steps=steps, seconds=steps * step_seconds, episode_length=episode_length)
    return select_after_training(family, evaluator, None, time_limit), evaluator.episode_count * episode_length


@pytest.mark.parametrize(
    ("steps", "episode_length", "step_seconds"),
    [(4096, 30, 0.04), (3000, 500, 0.04), (200_000, 20_000, 1e-4), (2_000_000, 300, 1e-4)],
)
def test_selection_takes_at_most_15_percent_of_a_run_and_offers_a_member(
    monkeypatch, steps, episode_length, step_seconds
):
    selection, selection_steps = select_with_clock(monkeypatch, steps, episode_length, step_seconds)
    assert selection_steps <= 0.15 * steps
    assert selection.members


def test_time_limit_ends_selection_and_is_recorded(monkeypatch):
    selection, selection_steps = select_with_clock(monkeypatch, 1_000_000, 10, 0.04, time_limit=2000)
    assert selection_steps * 0.04 <= 2000
    assert selection.summary["time_limited"]
    assert selection.members


def test_progress_names_each_stage(monkeypatch):
    clock = SimpleNamespace(perf_counter=itertools.count().__next__)
    monkeypatch.setattr("manyways.evaluation.selection_budget.time", clock)
    statuses = []
    family = make_family(SPHERE, steps=1_000_000, seconds=100, episode_length=300)
    select_after_training(family, SyntheticEvaluator(SPHERE), statuses.append)
    assert [status.split()[2] for status in statuses[:3]] == ["measuring", "screening", "confirming"]


def test_inherited_member_is_retained_after_training_but_stays_unpinned():
    members = {"m3": Member(np.float32([1, 0, 0]))}
    family = make_family(SPHERE, members, steps=1_000_000, seconds=100, episode_length=300)
    member = select_after_training(family, SyntheticEvaluator(SPHERE)).members["m3"]
    assert (member.latent.tolist(), member.kept) == ([1, 0, 0], False)
