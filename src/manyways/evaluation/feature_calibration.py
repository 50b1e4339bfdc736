"""Measures a trained ball of latents, and fits the `FeatureMap` that says what it reaches at the quality floor.

Every episode has its own latent, and a regression pools them. The last episodes of training are reused. New episodes
come in groups that share an initial state, whose effect is subtracted, and later rounds concentrate on the latents that
set each feature's range.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from manyways.core.episode_log import EpisodeLog
from manyways.core.latents import Ball
from manyways.evaluation.candidate_pool import CandidatePool
from manyways.evaluation.diversity import compute_feature_scale
from manyways.evaluation.evaluator import Episodes
from manyways.evaluation.grouped_ridge import UNPAIRED, fit_ridge
from manyways.policy.feature_map import FeatureMap, LatentModel, Latents, compute_basis

_SEED_NAMESPACE = 16
# A feature that costs nothing drifts until the last updates, so earlier episodes of training would bias every request.
_MIN_UNBIASED_PROGRESS = 0.98
_GROUP_SIZE = 8  # episodes that share an initial state: the anchor and seven other latents
_ROUND_FRACTIONS = (0.3, 0.35, 0.35)  # of the episodes
_MIN_GROUPS_PER_ROUND = 3
_FOCUS_FRACTION = 0.5  # of a later round's latents lie near the extremes; the rest cover the part at the floor
_FOCUS_RADIAL_MEAN = 1.1  # relative; the confidence bound keeps the extremes inside the true floor
_FOCUS_RADIAL_STD = 0.2
_FOCUS_STD = 0.05
# Episodes far under the floor vary most and matter least. Their weight falls off over this fraction of the slack.
_WEIGHT_FALLOFF = 0.5
_MIN_WEIGHT = 0.03
_MIN_SLACK = 0.01
# Where only a small part of the ball fails, the likelihood prefers a flat fit, which would claim the floor everywhere.
_MAX_RETURN_RIDGE = 1.0
_QUALITY_BOUND_STANDARD_ERRORS = 1.3  # one-sided 90%
_BOUND_FIT_LATENTS = 2048
_MIN_RANGE_STANDARD_ERRORS = 4
_MIN_RANGE_PER_STEP_STD = 0.05
_MAX_CORRELATED_FEATURES = 64  # the matrix is stored in the family's header
_RANGE_DIGITS = 3  # significant digits of the width


class Samples(NamedTuple):
    """Episodes for the regression."""

    latents: Latents
    returns: Float[np.ndarray, " count"]
    features: Float[np.ndarray, "count features"]
    groups: Int[np.ndarray, " count"]  # see `fit_ridge`

    @classmethod
    def from_log(cls, log: EpisodeLog, min_progress: float = 0.0) -> Self:
        fields = (log.latents, log.returns, log.features)
        latents, returns, features = (np.asarray(field, float)[log.progress >= min_progress] for field in fields)
        return cls(latents, returns, features, np.full(len(returns), UNPAIRED))

    @classmethod
    def from_paired_episodes(
        cls, latents: Float[np.ndarray, "group starts latent"], episodes: Episodes, first_group: int = 0
    ) -> Self:
        count = episodes.returns.size
        groups = first_group + np.arange(count) % latents.shape[1]
        return cls(latents.reshape(count, -1), episodes.returns.ravel(), episodes.features.reshape(count, -1), groups)


def calibrate_features(
    pool: CandidatePool,
    training_episodes: EpisodeLog | None,
    episode_budget: float,
    has_named_features: bool,
    seed: int,
) -> FeatureMap | None:
    """Fit a map to `training_episodes` and about `episode_budget` new episodes, which are charged to the pool's budget.

    With named features, most of `training_episodes` only show where to run the new ones.
    Returns None if the fit does not put the anchor above the random policy, since quality is then undefined.
    """
    evaluator = pool.evaluator
    space = evaluator.policies[0].spec.latents
    assert isinstance(space, Ball)
    random_return = float(pool.random.episodes.returns.mean())
    parts = [] if training_episodes is None else [Samples.from_log(training_episodes)]
    measured_episodes = [entry.episodes for entry in pool.measured_entries]

    def fit_parts() -> FeatureMap | None:
        samples = Samples(*map(np.concatenate, zip(*parts, strict=True)))
        step_std = compute_feature_scale(*measured_episodes)
        return fit_feature_map(space, samples, evaluator.task.feature_names, step_std, random_return, pool.floor)

    rng = np.random.default_rng([_SEED_NAMESPACE, seed])
    feature_map = fit_parts() if parts else None
    if training_episodes is not None and has_named_features:
        parts = [Samples.from_log(training_episodes, _MIN_UNBIASED_PROGRESS)]
    group_count = 0
    budget = pool.budget
    initial_steps = budget.used_steps
    step_limit = episode_budget * budget.steps_per_episode
    for round_index, fraction in enumerate(_ROUND_FRACTIONS if episode_budget else ()):
        start_count = max(round(fraction * episode_budget / _GROUP_SIZE), _MIN_GROUPS_PER_ROUND)
        # The budget assumes the anchor's episode length, and other styles may take longer.
        if used_steps := budget.used_steps - initial_steps:
            start_count = min(start_count, round(group_count * (step_limit - used_steps) / used_steps))
        if start_count < _MIN_GROUPS_PER_ROUND:
            break
        latents = _sample_round(space, feature_map, _GROUP_SIZE * start_count, rng)
        latents = latents.reshape(_GROUP_SIZE, start_count, space.size)
        latents[0] = space.anchor
        round_seed = (_SEED_NAMESPACE, seed, round_index)
        episodes = evaluator.evaluate_assignments(evaluator.assign_policy(0, latents), start_count, round_seed)
        budget.used_episodes += episodes.returns.size
        measured_episodes.append(episodes)
        parts.append(Samples.from_paired_episodes(latents, episodes, group_count))
        group_count += start_count
        feature_map = fit_parts()
    return feature_map


def fit_feature_map(
    space: Ball,
    samples: Samples,
    feature_names: list[str],
    step_std: Float[np.ndarray, " features"],
    random_return: float,
    floor: float,
) -> FeatureMap | None:
    """Fit the map to `samples`. Returns None if the anchor does not beat `random_return`."""
    basis = compute_basis(samples.latents)
    weights = np.ones(len(basis))
    for _ in range(2):  # the second fit uses the weights that the first gives
        return_fit = fit_ridge(basis, samples.returns[:, None], weights, samples.groups, _MAX_RETURN_RIDGE)
        anchor_gain = return_fit.intercept[0] - random_return
        if anchor_gain <= 0:
            return None
        shortfall = floor - 1 - basis @ return_fit.coefficients[:, 0] / anchor_gain
        falloff = _WEIGHT_FALLOFF * max(1 - floor, _MIN_SLACK)
        weights = np.maximum(1 / (1 + (np.maximum(shortfall, 0) / falloff) ** 2), _MIN_WEIGHT)
    feature_fit = fit_ridge(basis, samples.features, weights, samples.groups)

    # The confidence bound is projected onto the basis, so that the stored map needs no covariance matrix.
    sample_basis = compute_basis(space.sample(_BOUND_FIT_LATENTS, np.random.default_rng(0)))
    error_coefficients = np.linalg.lstsq(sample_basis, return_fit.compute_standard_errors(sample_basis, 0))[0]
    bound_coefficients = return_fit.coefficients[:, 0] - _QUALITY_BOUND_STANDARD_ERRORS * error_coefficients
    model = LatentModel(space, floor, feature_fit.intercept, feature_fit.coefficients, bound_coefficients / anchor_gain)

    lowest, highest = model.find_extreme_latents()
    # Where a feature rests on a bound, as a count does on 0, the fit scatters around it, but no episode passes it.
    observed_bounds = samples.features.min(0), samples.features.max(0)
    lows = np.clip(model.predict_features(lowest).diagonal(), *observed_bounds)
    highs = np.clip(model.predict_features(highest).diagonal(), *observed_bounds)
    basis_differences = compute_basis(highest) - compute_basis(lowest)
    unmoved_features = []
    for column, name in enumerate(feature_names):
        standard_error = feature_fit.compute_standard_errors(basis_differences[column, None], column)[0]
        min_width = max(_MIN_RANGE_STANDARD_ERRORS * standard_error, _MIN_RANGE_PER_STEP_STD * step_std[column])
        if highs[column] - lows[column] < min_width:
            unmoved_features.append(name)
    return FeatureMap(
        model=model,
        ranges={name: round_inward(low, high) for name, low, high in zip(feature_names, lows, highs, strict=True)},
        unmoved_features=tuple(unmoved_features),
        episode_std=feature_fit.residuals.std(0),
        step_std=step_std,
        episode_count=len(basis),
        episode_correlation=_compute_correlation(feature_fit.residuals),
    )


def _compute_correlation(residuals: Float[np.ndarray, "count features"]) -> Float[np.ndarray, "size size"] | None:
    if residuals.shape[1] > _MAX_CORRELATED_FEATURES:
        return None
    std = residuals.std(0)
    standardized = (residuals - residuals.mean(0)) / np.where(std > 0, std, 1)
    return standardized.T @ standardized / len(residuals)


def round_inward(low: float, high: float) -> tuple[float, float]:
    """Round a range to a few digits without widening it, so that its printed ends are valid targets."""
    if high <= low:
        return float(low), float(low)
    decimals = _RANGE_DIGITS - 1 - math.floor(math.log10(high - low))
    scale = 10.0**decimals
    return round(math.ceil(low * scale) / scale, decimals), round(math.floor(high * scale) / scale, decimals)


def _sample_round(space: Ball, feature_map: FeatureMap | None, count: int, rng: np.random.Generator) -> Latents:
    """Sample latents from the whole ball, or once there is a `feature_map`, from around the part at the floor."""
    if feature_map is None:
        return space.sample(count, rng)
    extremes = feature_map.model.find_extreme_latents().reshape(-1, space.size)
    is_focused = rng.random((count, 1)) < _FOCUS_FRACTION
    centers = np.where(is_focused, rng.choice(extremes, count), feature_map.model.sample_feasible(count, rng))
    scaled = centers * rng.normal(_FOCUS_RADIAL_MEAN, _FOCUS_RADIAL_STD, (count, 1))
    return space.project(scaled + rng.normal(0, _FOCUS_STD, scaled.shape))
