"""Measures the quality of latents as a function of their handicap, and inverts it to give skill levels."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import isotonic_regression

from manyways.core.errors import InputError
from manyways.core.transition import PolicyAssignment
from manyways.evaluation.evaluator import Episodes, Evaluator, Seed, get_episode_budget, get_step_budget
from manyways.evaluation.statistics import ReferenceReturns
from manyways.numerics.returns import compute_quality
from manyways.policy.family import Family
from manyways.policy.skill import SKILL_LEVELS, SkillCalibration

TARGET_HALF_WIDTH = 0.035
_SEED_NAMESPACE = 22
_NORMAL_QUANTILE = 1.96  # of a 95% confidence interval
_STEP_BUDGET_MULTIPLE = 30
# By whether the environment is jittable. Latents other than the members serve the interpolation between them.
_MIN_LATENT_COUNTS = {True: 12, False: 4}
_INITIAL_EPISODE_COUNTS = {True: 2048, False: 256}
_CANDIDATE_LATENT_COUNT = 256
MIN_EPISODE_COUNT = 32
_FIRST_ROUND_DIVISOR = 8  # each round doubles the episodes, so the initial count takes four
# The regression runs on the rank of the handicap, in which the sampling makes the return close to linear.
_RANKS = np.linspace(0, 1, 41)
_KERNEL_WIDTH = 0.12  # the standard deviation of a Gaussian kernel, in ranks from 0 to 1
_TIE_BREAK_SLOPE = 1e-6


class ReturnCurve(NamedTuple):
    """The mean return of one latent, which does not increase with the handicap."""

    handicaps: Float[np.ndarray, " points"]  # increasing from 0 to 1
    returns: Float[np.ndarray, " points"]
    standard_error: float  # of `returns`, as a root mean square over the middle half of the points

    def find_handicaps(self, target_returns: Float[np.ndarray, " targets"]) -> Float[np.ndarray, " targets"]:
        """Invert the curve. A target outside its range gives a handicap of 0 or 1."""
        return np.interp(target_returns, self.returns[::-1], self.handicaps[::-1])


def fit_return_curve(handicaps: Float[np.ndarray, " episodes"], returns: Float[np.ndarray, " episodes"]) -> ReturnCurve:
    """Fit by local linear regression on the ranks of `handicaps`, followed by isotonic regression."""
    order = handicaps.argsort()
    sorted_returns = returns[order]
    ranks = np.linspace(0, 1, len(order))
    offsets = ranks - _RANKS[:, None]
    kernel = np.exp(-0.5 * (offsets / _KERNEL_WIDTH) ** 2)
    first_moment = (kernel * offsets).sum(1, keepdims=True)
    second_moment = (kernel * offsets**2).sum(1, keepdims=True)
    weights = kernel * (second_moment - offsets * first_moment)
    weights /= weights.sum(1, keepdims=True)
    fitted = isotonic_regression(weights @ sorted_returns, increasing=False).x
    residuals = sorted_returns - np.interp(ranks, _RANKS, fitted)
    variances = weights**2 @ residuals**2
    curve_handicaps = np.quantile(handicaps, _RANKS)
    curve_handicaps[[0, -1]] = 0, 1
    # A strictly decreasing curve has an inverse.
    fitted -= _TIE_BREAK_SLOPE * (returns.std() or 1) * _RANKS
    return ReturnCurve(curve_handicaps, fitted, math.sqrt(variances[np.abs(_RANKS - 0.5) <= 0.25].mean()))


def sample_handicaps(curve: ReturnCurve | None, count: int, rng: np.random.Generator) -> Float[np.ndarray, " episodes"]:
    """Sample handicaps whose expected returns evenly cover the range of `curve`, or all of 0 to 1 without one."""
    fractions = (rng.permutation(count) + rng.random(count)) / count
    if curve is None:
        # Denser near both ends: an unstable task fails at a small handicap, and a confident policy at a large one.
        return np.sin(fractions * np.pi / 2) ** 2
    return curve.find_handicaps(curve.returns[-1] + fractions * np.ptp(curve.returns))


def evaluate_with_handicaps(
    evaluator: Evaluator,
    latents: Float[np.ndarray, "rows latent"],
    handicaps: Float[np.ndarray, "rows ..."],
    episodes: int,
    seed: Seed,
) -> Episodes:
    """Return results [rows + 1, episodes]: each latent, and then the random policy.

    A latent has one handicap, or one for each episode.
    """
    evaluator.multi_policy = replace(evaluator.multi_policy, has_handicaps=True)
    assignments = evaluator.assign_policy(0, np.repeat(latents[:, None], episodes, 1))
    assignments.latent[..., -1] = handicaps.reshape(len(latents), -1)
    rows = PolicyAssignment.concatenate([assignments, evaluator.assign_random_policy((1, episodes))])
    return evaluator.evaluate_assignments(rows, episodes, seed)


def calibrate_latents(
    family: Family, evaluator: Evaluator, episodes: int | None, seed: int, on_progress: Callable[[str], None] | None
) -> SkillCalibration:
    """Run rounds of episodes, each with handicaps that are sampled from the curves of all earlier rounds.

    Args:
        episodes: for each latent. If None, rounds continue until the mean half-width is `TARGET_HALF_WIDTH` or the
            step budget is spent.
    """
    task = evaluator.task
    is_jittable = task.env_factory.is_jittable
    latents = _select_latents(family, _MIN_LATENT_COUNTS[is_jittable], seed)
    episode_budget = get_episode_budget(task, family.summary.get("episode_length", task.max_steps))
    affordable_count = _STEP_BUDGET_MULTIPLE * episode_budget / len(latents)
    min_count = episodes or int(np.clip(affordable_count, MIN_EPISODE_COUNT, _INITIAL_EPISODE_COUNTS[is_jittable]))
    round_size = min_round_size = min_count // _FIRST_ROUND_DIVISOR
    reference_latent = family.anchor
    if reference_latent is None:  # the best latent, selected on separate episodes to avoid selection bias
        screening = evaluate_with_handicaps(
            evaluator, latents, np.zeros(len(latents)), round_size, (_SEED_NAMESPACE, seed, 0)
        )
        reference_latent = latents[screening.returns[:-1].mean(1).argmax()]
    rows = np.vstack([latents, reference_latent])

    rng = np.random.default_rng([_SEED_NAMESPACE, seed])
    curves: list[ReturnCurve | None] = [None] * len(latents)
    handicaps = np.zeros((len(rows), 0))
    returns = np.zeros((len(rows) + 1, 0))
    step_count = 0.0
    while True:
        round_handicaps = np.vstack([*(sample_handicaps(curve, round_size, rng) for curve in curves), [0] * round_size])
        round_seed = (_SEED_NAMESPACE, seed, 1, returns.shape[1])
        results = evaluate_with_handicaps(evaluator, rows, round_handicaps, round_size, round_seed)
        handicaps = np.hstack([handicaps, round_handicaps])
        returns = np.hstack([returns, results.returns])
        step_count += results.lengths.sum() * task.spec.agents
        count = returns.shape[1]
        fitted_curves = [fit_return_curve(handicaps[row], returns[row]) for row in range(len(latents))]
        curves = list(fitted_curves)
        if on_progress:
            on_progress(f"Calibrating skill: {count:,} episodes for each of {len(latents)} latents")
        if count < min_count:
            round_size = min(count, min_count - count)
            continue
        calibration = _invert_curves(latents, fitted_curves, ReferenceReturns(returns[-1], returns[-2]), task.name)
        required_count = count * (calibration.half_widths.mean() / TARGET_HALF_WIDTH) ** 2
        affordable_count = count * _STEP_BUDGET_MULTIPLE * get_step_budget(task) / max(step_count, 1)
        round_size = int(min(required_count, affordable_count, 2 * count)) - count
        if episodes or round_size < min_round_size:
            return calibration


def _select_latents(family: Family, min_count: int, seed: int) -> Float[np.ndarray, "latents latent"]:
    """Return the members and the anchor, and then by farthest-point sampling further latents up to `min_count`."""
    candidates = family.sample(_CANDIDATE_LATENT_COUNT, seed)
    first_latent = candidates[0] if family.anchor is None else family.anchor
    member_latents = [member.latent for member in family.members.values()]
    latents = np.unique(np.array([first_latent, *member_latents], np.float32), axis=0)
    while len(latents) < min_count:
        distances = np.linalg.norm(candidates[:, None] - latents, axis=-1).min(1)
        if not distances.any():
            break
        latents = np.vstack([latents, candidates[distances.argmax()]])
    return latents


def _invert_curves(
    latents: Float[np.ndarray, "latents latent"], curves: list[ReturnCurve], reference: ReferenceReturns, env_name: str
) -> SkillCalibration:
    random_return = reference.random.mean()
    anchor_return = reference.anchor.mean()
    episode_count = len(reference.random)
    if not reference.learned:
        raise InputError(
            f"Skill levels are undefined, because the family is not significantly better than a random policy in "
            f"{env_name} over {episode_count:,} episodes (random policy: {random_return:.4g}; family: "
            f"{anchor_return:.4g}). Train it longer, or raise `episodes`."
        )
    gain = anchor_return - random_return
    handicaps = np.array([curve.find_handicaps(random_return + gain * SKILL_LEVELS) for curve in curves], np.float32)
    handicaps[:, -1] = 0  # full skill is the latent unchanged, also if its quality exceeds 1
    qualities = compute_quality(np.array([curve.returns for curve in curves]), random_return, anchor_return)
    midpoint_variance = ((reference.random + reference.anchor) / 2).var(ddof=1) / episode_count
    standard_errors = np.sqrt(np.array([curve.standard_error for curve in curves]) ** 2 + midpoint_variance)
    return SkillCalibration(
        latents=latents,
        handicaps=handicaps,
        highest_qualities=qualities[:, 0],
        lowest_qualities=qualities[:, -1],
        half_widths=_NORMAL_QUANTILE * standard_errors / gain,
        episode_count=episode_count,
    )
