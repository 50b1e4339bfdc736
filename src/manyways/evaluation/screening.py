"""The first stage of member selection: which latents are worth the episodes of a confirmation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float

from manyways.core.episode_log import EpisodeLog
from manyways.evaluation.candidate_pool import CandidatePool
from manyways.evaluation.distinct_subset import (
    FeatureExtreme,
    propose_distinct_latents,
    sample_farthest_points,
    select_farthest_subset,
)
from manyways.evaluation.diversity import compute_feature_scale
from manyways.evaluation.evaluator import Episodes, Evaluator, Seed
from manyways.evaluation.feature_calibration import calibrate_features
from manyways.evaluation.floor_evidence import compute_floor_evidence
from manyways.evaluation.selection_budget import SelectionBudget
from manyways.policy.family import Family
from manyways.policy.feature_map import FeatureMap, Latents

_BUDGET_FRACTION = 0.4
_NAMED_FEATURES_BUDGET_FRACTION = 0.62  # their ranges are a result in their own right
_MAX_BUDGET_FRACTION = 0.7  # otherwise no episodes would be left to measure the members
_MIN_CALIBRATION_EPISODES = 72
_MAX_CALIBRATION_EPISODES = 20_000
_RECALIBRATION_FACTOR = 2  # a stored feature map is replaced only by one from this many times its episodes
_UNCALIBRATED_RADIUS = 0.5
_MAX_HEADROOM_SLACK_FRACTION = 0.5

_TARGET_EPISODES_PER_LATENT = 8
_LATENT_COUNT_RANGE = (24, 64)
_LATENTS_PER_MEMBER_RANGE = (2, 4)  # raises the range above when many members are requested
_SAMPLES_PER_LATENT = 8
_MIN_EPISODES = 2
_MAX_EPISODES = 128
_MAX_FINITE_EPISODES = 8
_RETURN_QUANTILE = 0.75


@dataclass(frozen=True)
class Screening:
    latents: Latents
    episodes: Episodes  # [latents, episodes]

    @property
    def best_latent(self) -> Float[np.ndarray, " latent"]:
        return self.latents[self.episodes.returns.mean(1).argmax()]

    def make_shortlist(
        self, random_return: float, floor: float, count: int, extremes: Sequence[FeatureExtreme]
    ) -> Latents:
        """Return up to `count` distinct latents that may meet the floor, then as many with more quality."""
        returns = self.episodes.returns.mean(1)
        features = self.episodes.features / compute_feature_scale(self.episodes)
        # One latent's mean over a few episodes is noisy, so a quantile of all latents stands for the anchor.
        gain = max(np.quantile(returns, _RETURN_QUANTILE) - random_return, 0)
        indices: list[int] = []
        for min_quality, total_count in ((floor, count), ((1 + floor) / 2, 2 * count)):
            passed = np.flatnonzero(returns >= min(random_return + min_quality * gain, returns.max()))
            order = passed[select_farthest_subset(features[passed], total_count, extremes)]
            indices = list(dict.fromkeys([*indices, *order.tolist()]))
        return self.latents[indices[: 2 * count]]


def screen_latents(family: Family, evaluator: Evaluator, budget: SelectionBudget, count: int, seed: Seed) -> Screening:
    """Run a few episodes of each latent of a finite family, or of latents that cover a sphere evenly."""
    budget.stage = "screening latents"
    episode_budget = _BUDGET_FRACTION * budget.count_remaining_episodes()
    if family.latents.is_finite:
        latents = np.eye(family.latents.size, dtype=np.float32)
        max_episodes = _MAX_FINITE_EPISODES  # it only finds the reference
    else:
        min_count, max_count = np.maximum(_LATENT_COUNT_RANGE, count * np.array(_LATENTS_PER_MEMBER_RANGE))
        latent_count = np.clip(episode_budget / _TARGET_EPISODES_PER_LATENT, min_count, max_count)
        latent_count = max(int(min(latent_count, episode_budget / _MIN_EPISODES)), 1)
        samples = family.latents.sample(_SAMPLES_PER_LATENT * latent_count, np.random.default_rng(seed))
        latents = samples[sample_farthest_points(samples, latent_count, [0])]
        max_episodes = _MAX_EPISODES
    episodes = evaluator.evaluate_latents(
        latents, int(np.clip(episode_budget / len(latents), _MIN_EPISODES, max_episodes)), seed
    )
    budget.used_episodes += episodes.returns.size
    return Screening(latents, episodes)


def obtain_feature_map(
    pool: CandidatePool,
    stored_map: FeatureMap | None,
    training_episodes: EpisodeLog | None,
    has_named_features: bool,
    seed: int,
) -> FeatureMap | None:
    """Return `stored_map` if it serves, and otherwise measure a map. Returns None if the budget is too small."""
    remaining_episodes = pool.budget.count_remaining_episodes()
    fraction = _NAMED_FEATURES_BUDGET_FRACTION if has_named_features else _BUDGET_FRACTION
    episode_count = np.clip(fraction * remaining_episodes, _MIN_CALIBRATION_EPISODES, _MAX_CALIBRATION_EPISODES)
    if stored_map and stored_map.model.floor != pool.floor:
        stored_map = None
    if stored_map and episode_count < _RECALIBRATION_FACTOR * stored_map.episode_count:
        return stored_map
    if training_episodes is not None and len(training_episodes.returns) < _MIN_CALIBRATION_EPISODES:
        training_episodes = None
    is_affordable = episode_count <= _MAX_BUDGET_FRACTION * remaining_episodes
    if training_episodes is None and not is_affordable:
        return stored_map
    # Without named features the map only proposes candidates, and new episodes are worth more in their confirmation.
    is_log_sufficient = training_episodes is not None and len(training_episodes.returns) >= episode_count
    new_episode_count = episode_count if is_affordable and (has_named_features or not is_log_sufficient) else 0
    pool.budget.stage = "measuring the feature ranges"
    return calibrate_features(pool, training_episodes, float(new_episode_count), has_named_features, seed) or stored_map


def propose_ball_latents(
    pool: CandidatePool,
    count: int,
    extremes: Sequence[FeatureExtreme],
    identification_episodes: int,
) -> Latents:
    """Return the `count` most distinct latents that the remaining episodes are likely to confirm."""
    feature_map = pool.feature_map
    if feature_map is None:
        axis_count = len(pool.reference.get_latent())
        axes = _UNCALIBRATED_RADIUS * np.eye(axis_count, dtype=np.float32)
        return np.stack([axes, -axes], 1).reshape(-1, axis_count)[:count]
    reference = pool.reference_returns
    # The anchor against its own episodes in another order has the noise of a latent that is as good.
    evidence = compute_floor_evidence(np.roll(reference.anchor, 1), reference, pool.floor, 0, is_predicted=True)
    share = max(pool.budget.count_remaining_episodes() / (count + 2), _MIN_EPISODES)
    headroom = min(evidence.compute_required_excess(share) / 2, _MAX_HEADROOM_SLACK_FRACTION * evidence.slack)
    covariance = feature_map.episode_covariance / identification_episodes
    min_difference = pool.compute_resolution().min_difference
    return propose_distinct_latents(
        feature_map.model, count, pool.floor + headroom, covariance, min_difference, extremes
    )
