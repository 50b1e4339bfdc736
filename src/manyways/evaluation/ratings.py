"""Game results and Elo ratings. A score counts a win as 1 and a draw as 1/2."""

import math

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq
from scipy.special import expit

from manyways.numerics.array_types import AnyArray

_POINTS_PER_LOGIT = 400 / math.log(10)
_SEARCH_MARGIN = 10_000  # rating points
_RATING_TOLERANCE = 0.01
_DRAW_TOLERANCE = 1e-6  # of a difference of returns


def compute_return_margins(returns: Float[AnyArray, "*games agents"]) -> Float[AnyArray, "*games agents"]:
    """Return each agent's return minus the mean return of the other agents."""
    other_returns = returns.sum(-1, keepdims=True) - returns
    return returns - other_returns / (returns.shape[-1] - 1)


def compute_game_scores(margin: Float[AnyArray, "*games"]) -> Float[AnyArray, "*games"]:
    """Return 1, 1/2 or 0 for each game, from the player's return minus its opponent's."""
    return 0.5 * (margin > _DRAW_TOLERANCE) + 0.5 * (margin >= -_DRAW_TOLERANCE)


def rate_score(game_count: float, score_sum: float) -> float:
    """Return `fit_rating` for a single opponent with the rating 0."""
    return _POINTS_PER_LOGIT * math.log((score_sum + 0.5) / (game_count - score_sum + 0.5))


def fit_rating(
    opponent_ratings: Float[np.ndarray, " opponents"],
    game_counts: Float[np.ndarray, " opponents"],
    score_sums: Float[np.ndarray, " opponents"],
    prior_rating: float,
) -> float:
    """Return the rating r that maximizes the likelihood, where the expected score is 1 / (1 + 10^((r_opp - r) / 400)).

    One drawn game against `prior_rating` is added, which keeps r finite after only wins or only losses.
    """
    ratings = np.append(opponent_ratings, prior_rating)
    counts = np.append(game_counts, 1)
    total_score = float(score_sums.sum()) + 0.5

    def compute_excess_score(rating: float) -> float:
        return float(counts @ expit((rating - ratings) / _POINTS_PER_LOGIT)) - total_score

    bounds = (ratings.min() - _SEARCH_MARGIN, ratings.max() + _SEARCH_MARGIN)
    return float(brentq(compute_excess_score, *bounds, xtol=_RATING_TOLERANCE))
