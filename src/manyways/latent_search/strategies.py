"""The two strategies for searching a latent space."""

import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist

from manyways.core.latents import LatentSpace
from manyways.storage.search_file import StoredEvolution, StoredGaussianProcess

_INITIAL_TRIAL_COUNT = 5  # space-filling trials before the posterior is used
_MAX_SQUARED_DISTANCE = 4.0  # between unit vectors
_TIE_BREAK_NOISE = 1e-3
_INITIAL_EXPLORATION_BONUS = 1.5  # in standard deviations, on top of 1; decays to 0 over the budget
_PENDING_PENALTY = 1e3
_FAILURE_PENALTY = 1e6
_KERNEL_BANDWIDTHS = (0.3, 0.7, 1.5)
_NOISE_VARIANCES = (0.02, 0.1, 0.3, 0.6, 0.85)
_MIN_SIGNAL_VARIANCE = 0.2

_ELITE_COUNT = 10
_EXPLORATION_PROBABILITY = 0.5
_EXPLORATION_BUDGET_FRACTION = 0.75
_MUTATION_HALF_RANGE = 0.1


class _KernelFit(NamedTuple):
    loss: float  # twice the negative log marginal likelihood, up to a constant
    bandwidth: float
    noise_variance: float
    cholesky: tuple[np.ndarray, bool]


@dataclass
class GaussianProcess:
    """Asks by upper confidence bound, and recommends the evaluated candidate with the highest posterior mean.

    One-hot latents are all far apart, so over a finite family this is a multi-armed bandit.
    """

    candidates: list[list[float]]
    pending_indices: list[int] = field(default_factory=list)  # asked for, and not yet scored
    evaluated_indices: list[int] = field(default_factory=list)
    scores: list[float | None] = field(default_factory=list)  # one per evaluated index; None for a failed trial

    def ask(self, space: LatentSpace, budget: int, rng: np.random.Generator) -> list[float]:
        has_too_few_scores = len(self.scores) < min(_INITIAL_TRIAL_COUNT, len(self.candidates))
        if has_too_few_scores or len(set(self.scores)) == 1:
            distances = self._squared_distances[:, self.evaluated_indices + self.pending_indices]
            acquisition = distances.min(axis=1, initial=_MAX_SQUARED_DISTANCE)
            acquisition += _TIE_BREAK_NOISE * rng.random(len(acquisition))
        else:
            mean, std = self._compute_posterior()
            remaining_fraction = max(1 - len(self.scores) / budget, 0)
            acquisition = mean + (1 + _INITIAL_EXPLORATION_BONUS * remaining_fraction) * std
            acquisition[self.pending_indices] -= _PENDING_PENALTY
        acquisition[self._failed_indices] -= _FAILURE_PENALTY
        index = int(acquisition.argmax())
        self.pending_indices.append(index)
        return self.candidates[index]

    def tell(self, latent: list[float], score: float | None) -> None:
        index = self.candidates.index(latent)
        self.evaluated_indices.append(index)
        self.scores.append(score)
        if index in self.pending_indices:
            self.pending_indices.remove(index)

    def find_best(self) -> list[float] | None:
        eligible = np.setdiff1d(self.evaluated_indices, self._failed_indices).astype(int)
        if not eligible.size:
            return None
        mean, _ = self._compute_posterior()
        return self.candidates[int(eligible[mean[eligible].argmax()])]

    def to_stored(self) -> StoredGaussianProcess:
        return StoredGaussianProcess(
            candidates=self.candidates,
            pending_indices=self.pending_indices,
            evaluated_indices=self.evaluated_indices,
            scores=self.scores,
        )

    @classmethod
    def from_stored(cls, stored: StoredGaussianProcess) -> Self:
        return cls(stored.candidates, stored.pending_indices, stored.evaluated_indices, stored.scores)

    @property
    def _failed_indices(self) -> list[int]:
        return [index for index, score in zip(self.evaluated_indices, self.scores, strict=True) if score is None]

    @cached_property
    def _squared_distances(self) -> Float[np.ndarray, "candidates candidates"]:
        return np.asarray(cdist(self.candidates, self.candidates, "sqeuclidean"))

    def _standardize_scores(self) -> Float[np.ndarray, " trials"]:
        scores = np.array(self.scores, float)
        # A failed trial gets a score below all others, which also lowers the posterior mean of nearby candidates.
        scores[np.isnan(scores)] = np.nanmin(scores) - (np.nanstd(scores) or 1)
        return np.asarray((scores - scores.mean()) / (scores.std() or 1))

    def _compute_posterior(self) -> tuple[Float[np.ndarray, " candidates"], Float[np.ndarray, " candidates"]]:
        """The posterior mean and std of every candidate, under the maximum-likelihood bandwidth and noise."""
        scores = self._standardize_scores()
        # Repeated trials of one candidate are pooled, so the cost is bounded for any budget.
        indices, groups, counts = np.unique(self.evaluated_indices, return_inverse=True, return_counts=True)
        mean_scores = np.bincount(groups, scores) / counts
        residual_sum_of_squares = ((scores - mean_scores[groups]) ** 2).sum()
        repeat_count = len(scores) - len(indices)
        distances = self._squared_distances[:, indices]

        def fit_kernel(bandwidth: float, noise_variance: float) -> _KernelFit:
            covariance = _compute_rbf_kernel(distances[indices], bandwidth, noise_variance)
            cholesky = cho_factor(covariance + np.diag(noise_variance / counts))
            log_determinant = 2 * np.log(cholesky[0].diagonal()).sum()
            loss = mean_scores @ cho_solve(cholesky, mean_scores) + log_determinant
            loss = loss + residual_sum_of_squares / noise_variance + repeat_count * math.log(noise_variance)
            return _KernelFit(loss, bandwidth, noise_variance, cholesky)

        fit = min(fit_kernel(bandwidth, noise) for bandwidth in _KERNEL_BANDWIDTHS for noise in _NOISE_VARIANCES)
        kernel = _compute_rbf_kernel(distances, fit.bandwidth, fit.noise_variance)
        mean = kernel @ cho_solve(fit.cholesky, mean_scores)
        variance = kernel.max() - (kernel * cho_solve(fit.cholesky, kernel.T).T).sum(axis=1)
        return mean, np.sqrt(np.maximum(variance, 0))


def _compute_rbf_kernel(
    squared_distances: Float[np.ndarray, "rows columns"], bandwidth: float, noise_variance: float
) -> Float[np.ndarray, "rows columns"]:
    """s * exp(-d^2 / bandwidth). Scores have unit variance, so the signal variance s is 1 - `noise_variance`."""
    signal_variance = max(1 - noise_variance, _MIN_SIGNAL_VARIANCE)
    return np.asarray(signal_variance * np.exp(-squared_distances / bandwidth))


@dataclass
class Evolution:
    """Algorithm 2 of the ADAP supplement: sample and mutate, then replicate and prune the ten best."""

    generation: int = 0
    population: list[tuple[float, list[float]]] = field(default_factory=list)  # (score, latent), best first
    failed_latents: list[list[float]] = field(default_factory=list)

    def ask(self, space: LatentSpace, budget: int, rng: np.random.Generator) -> list[float]:
        self.generation += 1
        may_explore = rng.random() <= _EXPLORATION_PROBABILITY
        is_exploring = may_explore and self.generation <= _EXPLORATION_BUDGET_FRACTION * budget
        # Each phase has two equally likely operators: sample or mutate, and replicate or prune.
        use_first_operator = rng.random() <= 0.5
        elite_index = int(rng.integers(_ELITE_COUNT))
        if len(self.population) <= _ELITE_COUNT or (is_exploring and use_first_operator):
            return list(space.sample(1, rng)[0].tolist())
        _, latent = self.population[elite_index]
        if is_exploring:
            mutation = rng.uniform(-_MUTATION_HALF_RANGE, _MUTATION_HALF_RANGE, space.size)
            return list(space.project(mutation + latent).tolist())
        if not use_first_operator:
            del self.population[elite_index]  # `tell` inserts it again with its new score
        return latent

    def tell(self, latent: list[float], score: float | None) -> None:
        if score is None:
            self.failed_latents.append(latent)
        else:
            self.population.append((score, latent))
        self.population = [entry for entry in self.population if entry[1] not in self.failed_latents]
        self.population.sort(key=lambda entry: -entry[0])

    def find_best(self) -> list[float] | None:
        return self.population[0][1] if self.population else None

    def to_stored(self) -> StoredEvolution:
        return StoredEvolution(
            generation=self.generation, population=self.population, failed_latents=self.failed_latents
        )

    @classmethod
    def from_stored(cls, stored: StoredEvolution) -> Self:
        return cls(stored.generation, stored.population, stored.failed_latents)
