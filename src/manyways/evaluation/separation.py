"""Whether latents differ: visibly, repeatably, and enough to be identified within a number of episodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float
from scipy.special import chdtri, ndtr

from manyways.evaluation.diversity import EpisodeFeatures, compute_feature_moments, compute_whitening_matrix
from manyways.evaluation.evaluator import Episodes

_IDENTIFICATION_DECISIONS = 300
_MIN_ACCURACY = 0.85
# In standard deviations. The accuracy alone would accept one similar pair among many distinct members.
_MIN_PAIR_DISTANCE = 2.0
_MIN_T_STATISTIC = 5.0  # high, because there are many pairs and cross-validation widens the null distribution
_FOLD_COUNT = 4
_MIN_WHITENED_STD = 0.05
_VISIBLE_STD_FRACTION = 0.2
_MIN_VISIBLE_STD_FRACTION = 0.03
_VISIBLE_LEVEL_FRACTION = 0.15


@dataclass(frozen=True)
class FeatureResolution:
    """The smallest visible difference in each feature, in the feature's units."""

    min_difference: Float[np.ndarray, " features"]
    is_magnitude: Bool[np.ndarray, " features"]  # never negative, so that a ratio of two values has a meaning


@dataclass(frozen=True)
class Separation:
    """Pairwise distances between latents, in standard deviations of the mean of the identification episodes."""

    distances: Float[np.ndarray, "latents latents"]
    is_visible: Bool[np.ndarray, "latents latents"]
    is_significant: Bool[np.ndarray, "latents latents"]

    @property
    def confirmed_distances(self) -> Float[np.ndarray, "latents latents"]:
        """The distances, with 0 for each pair whose difference is invisible or may be noise."""
        return np.where(self.is_visible & self.is_significant, self.distances, 0)

    def compute_accuracy(self, indices: Sequence[int]) -> float:
        """Return the probability of identifying a latent among `indices`: mean_i prod_{j != i} Phi(d_ij / 2)."""
        pair_accuracies = ndtr(self.distances[np.ix_(indices, indices)] / 2)
        np.fill_diagonal(pair_accuracies, 1)
        return float(pair_accuracies.prod(1).mean())

    def are_distinct(self, indices: Sequence[int]) -> bool:
        pair_distances = self.confirmed_distances[np.ix_(indices, indices)][np.triu_indices(len(indices), 1)]
        return bool((pair_distances >= _MIN_PAIR_DISTANCE).all()) and self.compute_accuracy(indices) >= _MIN_ACCURACY


def get_default_identification_episodes(episode_length: float) -> int:
    """Return the number of episodes that hold a few hundred decisions."""
    return max(1, round(_IDENTIFICATION_DECISIONS / max(episode_length, 1)))


def compute_feature_resolution(batches: Sequence[Episodes], random: Episodes | None) -> FeatureResolution:
    """Return a fifth of each feature's standard deviation over steps, or 15% of the mean of a rare event's rate.

    The random policy's standard deviation is a lower bound. Without it, a family that hardly moves would set a scale
    on which its own differences look large.
    """
    mean, std = compute_feature_moments(*batches)
    if random is not None:
        std = np.maximum(std, compute_feature_moments(random)[1])
        batches = [*batches, random]
    std = np.where(std > 0, std, 1.0)
    is_magnitude = np.all([(batch.features >= 0).reshape(-1, len(mean)).all(0) for batch in batches], 0)
    default = _VISIBLE_STD_FRACTION * std
    relative = np.clip(_VISIBLE_LEVEL_FRACTION * mean, _MIN_VISIBLE_STD_FRACTION * std, default)
    return FeatureResolution(np.where(is_magnitude, relative, default), is_magnitude)


def shrink_mean_differences(
    differences: Float[np.ndarray, "*batch episodes features"],
) -> Float[np.ndarray, "*batch features"]:
    """Return the mean over episodes, times max(0, 1 - 2 ln(features) / t^2), which removes most pure noise."""
    episode_count, feature_count = differences.shape[-2:]
    means = differences.mean(-2)
    noise = 2 * math.log(feature_count) * differences.var(-2) / max(episode_count - 1, 1)
    return means * np.maximum(1 - noise / np.maximum(means**2, np.finfo(float).eps), 0)


def compute_separation(
    features: EpisodeFeatures, resolution: FeatureResolution, identification_episodes: int
) -> Separation:
    """Measure each pair of latents on episodes that share their initial states.

    Each pair's linear discriminant is fitted on other episodes than those that it is measured on, so the distances
    are not inflated by noise, however many features there are.
    """
    latent_count, episode_count, _ = features.shape
    scaled = features / resolution.min_difference
    is_visible = np.array([(np.abs(shrink_mean_differences(row - scaled)) >= 1).any(-1) for row in scaled])
    if episode_count < _FOLD_COUNT:
        return Separation(np.zeros((latent_count, latent_count)), is_visible, np.zeros_like(is_visible))

    folds = np.array_split(np.arange(episode_count), _FOLD_COUNT)
    projections = np.concatenate([_project_held_out(scaled * _VISIBLE_STD_FRACTION, fold) for fold in folds], -1)
    # A difference of two episodes has twice the variance of one.
    std = np.maximum(projections.std(-1, ddof=1) / math.sqrt(2), _MIN_WHITENED_STD)
    distances = np.maximum(projections.mean(-1), 0) / std
    is_significant = distances * math.sqrt(episode_count / 2) >= _MIN_T_STATISTIC
    return Separation(distances * math.sqrt(identification_episodes), is_visible, is_significant)


def _compute_pooled_weights(features: EpisodeFeatures) -> Float[np.ndarray, " features"]:
    """Return weights from 0 to 1 that keep a feature in which the latents differ overall, if no pair shows it."""
    latent_count, episode_count, feature_count = features.shape
    degrees_of_freedom = max(latent_count - 1, 1)
    centered = features - features.mean(0)
    noise = centered.var(1, ddof=1).mean(0) / episode_count
    threshold = noise * chdtri(degrees_of_freedom, 1 / feature_count) / degrees_of_freedom
    return np.maximum(1 - threshold / np.maximum(centered.mean(1).var(0), np.finfo(float).eps), 0)


def _project_held_out(features: EpisodeFeatures, fold: np.ndarray) -> Float[np.ndarray, "latents latents fold"]:
    """Project each pair's differences in the episodes `fold` onto the direction that the other episodes give."""
    train_features = np.delete(features, fold, axis=1)
    whitening = compute_whitening_matrix(train_features - train_features.mean(0))
    train_points = train_features @ whitening
    test_points = features[:, fold] @ whitening
    pooled_weights = _compute_pooled_weights(train_points)
    rows = []
    for train_row, test_row in zip(train_points, test_points, strict=True):
        differences = train_row - train_points
        means = differences.mean(1)
        magnitudes = np.maximum(np.abs(shrink_mean_differences(differences)), pooled_weights * np.abs(means))
        directions = np.sign(means) * magnitudes
        directions /= np.maximum(np.linalg.norm(directions, axis=-1, keepdims=True), np.finfo(float).tiny)
        rows.append(np.einsum("lef,lf->le", test_row - test_points, directions))
    return np.array(rows)
