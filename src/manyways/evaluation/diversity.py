"""Diversity metrics, computed from the mean features of each member's episodes."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.spatial.distance import cdist, pdist

from manyways.evaluation.evaluator import Episodes

EpisodeFeatures = Float[np.ndarray, "members episodes features"]

# A difference below this many per-step standard deviations is not a style, even if it is repeatable.
MIN_FEATURE_DIFFERENCE = 0.05
_CONSTANT_FEATURE_RTOL = 1e-6
_MAX_PAIRWISE_EPISODES = 256  # `pdist` is quadratic in the episode count
_MIN_EIGENVALUE = 1e-12
_SHRINKAGE_SAMPLES_PER_FEATURE = 4
_TIE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class Diversity:
    """Diversity metrics of a set of latents. Distances are in per-step standard deviations of the features."""

    members: int
    score: float  # DUPLEX's diversity score
    nearest_distance: float  # mean distance from a member to its nearest neighbor
    within_distance: float  # mean distance between two episodes of one member
    effective_members: float  # Vendi score
    traceability: float  # member classification accuracy; chance level is 1 / members


def compute_feature_scale(*batches: Episodes) -> Float[np.ndarray, " features"]:
    """Return each feature's standard deviation over all steps of all `batches`, or 1 if the feature is constant."""
    _, std = compute_feature_moments(*batches)
    return np.where(std > 0, std, 1.0)


def compute_feature_moments(
    *batches: Episodes,
) -> tuple[Float[np.ndarray, " features"], Float[np.ndarray, " features"]]:
    """Return each feature's mean and standard deviation over all steps of all `batches`."""
    lengths = np.concatenate([batch.lengths.ravel() for batch in batches])

    def average_over_steps(arrays: list[Float[np.ndarray, "... features"]]) -> Float[np.ndarray, " features"]:
        per_episode = np.concatenate([array.reshape(-1, array.shape[-1]) for array in arrays])
        return np.average(per_episode, axis=0, weights=lengths)

    mean = average_over_steps([batch.features for batch in batches])
    mean_square = average_over_steps([batch.squares for batch in batches])
    std = np.sqrt(np.maximum(mean_square - mean**2, 0))
    return mean, np.where(std > _CONSTANT_FEATURE_RTOL * np.abs(mean), std, 0.0)


def rank_features_by_variance(features: EpisodeFeatures) -> list[int]:
    """Return the feature indices by descending between-member variance, corrected for sampling noise."""
    between_variance = features.mean(1).var(0)
    sampling_variance = features.var(1).mean(0) / features.shape[1]
    return np.argsort(sampling_variance - between_variance, kind="stable").tolist()


def compute_nearest_distances(features: EpisodeFeatures) -> Float[np.ndarray, " members"]:
    """Return min_{j != i} |m_i - m_j| for each member i, where m_i is its mean feature vector."""
    means = features.mean(1)
    distances = cdist(means, means)
    np.fill_diagonal(distances, np.inf)
    return distances.min(1)


def compute_duplex_score(features: EpisodeFeatures) -> float:
    """Return 1 / (2 n) * sum_i min_{j != i} |m_i - m_j|^2 for n members with mean features m_i."""
    return float((compute_nearest_distances(features) ** 2).mean() / 2)


def compute_within_distance(features: EpisodeFeatures) -> float:
    """Return the mean distance between two episodes of the same member."""
    return float(np.mean([pdist(episodes[:_MAX_PAIRWISE_EPISODES]).mean() for episodes in features]))


def compute_vendi_score(features: EpisodeFeatures) -> float:
    """Return exp(entropy of the eigenvalues of K / n).

    K_ij = exp(-|m_i - m_j|^2 / (2 h^2)), and the bandwidth h is the within-member distance.
    """
    means = features.mean(1)
    bandwidth = max(compute_within_distance(features), MIN_FEATURE_DIFFERENCE)
    kernel = np.exp(-cdist(means, means, "sqeuclidean") / (2 * bandwidth**2))
    eigenvalues = np.linalg.eigvalsh(kernel / len(means))
    eigenvalues = eigenvalues[eigenvalues > _MIN_EIGENVALUE]
    return float(np.exp(-(eigenvalues * np.log(eigenvalues)).sum()))


def compute_whitening_matrix(features: EpisodeFeatures) -> Float[np.ndarray, "features features"]:
    """Return the symmetric W such that `features @ W` has approximately unit within-member covariance."""
    member_count, episode_count, feature_count = features.shape
    residuals = (features - features.mean(1, keepdims=True)).reshape(-1, feature_count)
    degrees_of_freedom = max(member_count * (episode_count - 1), 1)
    covariance = residuals.T @ residuals / degrees_of_freedom
    # Shrink toward the diagonal: with few episodes per feature, the sample correlations are mostly noise.
    sample_weight = degrees_of_freedom / (degrees_of_freedom + _SHRINKAGE_SAMPLES_PER_FEATURE * feature_count)
    covariance = sample_weight * covariance + (1 - sample_weight) * np.diag(covariance.diagonal())
    ridge = MIN_FEATURE_DIFFERENCE**2 / 4 * np.eye(feature_count)
    eigenvalues, eigenvectors = np.linalg.eigh(covariance + ridge)
    return (eigenvectors / np.sqrt(eigenvalues)) @ eigenvectors.T


def remove_start_state_effect(features: EpisodeFeatures) -> EpisodeFeatures:
    """Subtract the offset that each start state adds to all members, preserving the variance of independent noise."""
    member_count = len(features)
    if member_count <= 1:
        return features
    means = features.mean(1, keepdims=True)
    residuals = features - means
    return means + (residuals - residuals.mean(0)) * np.sqrt(member_count / (member_count - 1))


def compute_traceability(features: EpisodeFeatures, fold_count: int = 4) -> float:
    """Return the cross-validated accuracy of a nearest-mean classifier from an episode to its member."""
    member_count, episode_count, feature_count = features.shape
    correct_count = 0.0
    for test_indices in np.array_split(np.arange(episode_count), min(fold_count, episode_count)):
        train_features = np.delete(features, test_indices, axis=1)
        test_features = features[:, test_indices].reshape(-1, feature_count)
        whitening = compute_whitening_matrix(train_features)
        distances = cdist(test_features @ whitening, train_features.mean(1) @ whitening)
        is_nearest = distances <= distances.min(1, keepdims=True) + _TIE_TOLERANCE
        labels = np.repeat(np.arange(member_count), len(test_indices))
        # A tie between k members counts as 1 / k correct.
        correct_count += (is_nearest[np.arange(len(labels)), labels] / is_nearest.sum(1)).sum()
    return float(correct_count / (member_count * episode_count))


def compute_diversity_metrics(features: EpisodeFeatures) -> Diversity | None:
    """Return all metrics of the scaled `features`, or None with fewer than two members or two episodes."""
    if min(features.shape[:2]) < 2:
        return None
    return Diversity(
        members=len(features),
        score=compute_duplex_score(features),
        nearest_distance=float(compute_nearest_distances(features).mean()),
        within_distance=compute_within_distance(features),
        effective_members=compute_vendi_score(features),
        traceability=compute_traceability(features),
    )
