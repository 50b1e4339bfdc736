"""Farthest-point selection of the latents whose features differ most."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import cdist

from manyways.evaluation.diversity import EpisodeFeatures, compute_whitening_matrix
from manyways.evaluation.separation import Separation
from manyways.policy.feature_map import LatentModel

_REFINEMENT_PASSES = 4
_MAX_RESTARTS = 8
_MIN_NOISE = 0.3  # in visible differences; it keeps errors of the map from counting as distance
_DISTANCE_PER_VISIBLE_DIFFERENCE = 2.5

_Points = Float[np.ndarray, "points dimensions"]


class FeatureExtreme(NamedTuple):
    """A request for the latent with the highest (`sign=1`) or lowest (`sign=-1`) mean of one feature."""

    feature_index: int
    sign: Literal[1, -1]


def find_extreme_indices(means: Float[np.ndarray, "latents features"], extremes: Sequence[FeatureExtreme]) -> list[int]:
    return list(dict.fromkeys(int((sign * means[:, feature_index]).argmax()) for feature_index, sign in extremes))


def sample_farthest_points(points: _Points, count: int, initial_indices: Sequence[int]) -> list[int]:
    """Extend `initial_indices` to `count` indices, each time with the point farthest from those selected."""
    indices = list(initial_indices)
    while len(indices) < min(count, len(points)):
        distances = cdist(points, points[indices]).min(1)
        distances[indices] = -1
        indices.append(int(distances.argmax()))
    return indices


def select_farthest_subset(features: EpisodeFeatures, count: int, extremes: Sequence[FeatureExtreme]) -> list[int]:
    """Return `count` member indices: those of `extremes`, then the farthest points in whitened feature space."""
    means = features.mean(1)
    points = means @ compute_whitening_matrix(features)
    initial_indices = find_extreme_indices(means, extremes) or [_find_outermost_index(points)]
    return sample_farthest_points(points, count, initial_indices)


def select_distinct_subset(separation: Separation, max_count: int, required_indices: Sequence[int]) -> list[int]:
    """Return the largest subset found, up to `max_count`, that `separation` calls distinct.

    It starts with `required_indices`, which must be distinct. If it finds no distinct pair, it returns index 0.
    """
    best_indices = list(required_indices) or [0]
    distances = separation.confirmed_distances
    max_size = min(max_count, len(distances))
    while len(best_indices) < max_size:  # bisects the size
        size = (len(best_indices) + max_size + 1) // 2
        subsets = _find_spaced_subsets(distances, size, required_indices)
        if distinct_subsets := [subset for subset in subsets if separation.are_distinct(subset)]:
            best_indices = max(distinct_subsets, key=lambda subset: _get_min_distance(distances, subset))
        else:
            max_size = size - 1
    return best_indices


def propose_distinct_latents(
    model: LatentModel,
    count: int,
    min_quality: float,
    noise_covariance: Float[np.ndarray, "features features"],
    min_difference: Float[np.ndarray, " features"],
    extremes: Sequence[FeatureExtreme],
) -> Float[np.ndarray, "latents latent"]:
    """Return `count` latents of `min_quality` whose predicted features are far apart."""
    latents = model.feasible_latents[model.predict_quality_bound(model.feasible_latents) >= min_quality]
    scaled = model.predict_features(latents) / min_difference
    covariance = noise_covariance / np.outer(min_difference, min_difference)
    covariance += _MIN_NOISE**2 * np.eye(len(covariance))
    points = np.linalg.solve(np.linalg.cholesky(covariance), scaled.T).T
    required_indices = find_extreme_indices(scaled, extremes)

    def compute_distances(index: int) -> Float[np.ndarray, " latents"]:
        """A pair must be both identifiable and visibly different, so the weaker of the two counts."""
        visible_distances = _DISTANCE_PER_VISIBLE_DIFFERENCE * np.abs(scaled - scaled[index]).max(1)
        return np.minimum(np.linalg.norm(points - points[index], axis=1), visible_distances)

    indices = list(required_indices) or [_find_outermost_index(points)]
    columns = [compute_distances(index) for index in indices]
    while len(indices) < min(count, len(points)):
        indices.append(int(np.min(columns, 0).argmax()))
        columns.append(compute_distances(indices[-1]))
    distances = np.stack(columns, 1)
    # Farthest-point sampling alone bisects a line, so it finds three well-spaced points where four fit.
    for _ in range(_REFINEMENT_PASSES if len(indices) > 1 else 0):
        for position in range(len(required_indices), len(indices)):
            indices[position] = int(np.delete(distances, position, axis=1).min(1).argmax())
            distances[:, position] = compute_distances(indices[position])
    return latents[indices]


def _find_outermost_index(points: _Points) -> int:
    return int(cdist(points, points.mean(0, keepdims=True)).argmax())


def _find_spaced_subsets(
    distances: Float[np.ndarray, "points points"], size: int, required_indices: Sequence[int]
) -> list[list[int]]:
    """Return subsets of `size` with a large minimum distance: one for each choice of the first optional index."""

    def find_farthest_index(indices: list[int]) -> int:
        nearest_distances = distances[:, indices].min(1)
        nearest_distances[indices] = -1
        return int(nearest_distances.argmax())

    first_indices = [index for index in np.argsort(-distances.sum(1)).tolist() if index not in required_indices]
    subsets = []
    for first_index in first_indices[:_MAX_RESTARTS]:
        indices = [*required_indices, first_index]
        while len(indices) < size:
            indices.append(find_farthest_index(indices))
        for _ in range(_REFINEMENT_PASSES):
            for position in range(len(required_indices), size):
                indices[position] = find_farthest_index(indices[:position] + indices[position + 1 :])
        subsets.append(indices)
    return subsets


def _get_min_distance(distances: Float[np.ndarray, "points points"], indices: list[int]) -> float:
    return float(distances[np.ix_(indices, indices)][np.triu_indices(len(indices), 1)].min())
