"""Ridge regression on episodes, of which some share an initial state."""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Float, Int

UNPAIRED = -1  # the group of the episodes that each have their own initial state

_RIDGE_CHOICES = 10.0 ** np.arange(-2.5, 3.5, 0.5)
_MIN_UNPAIRED_WEIGHT = 0.01


@dataclass(frozen=True)
class RidgeFit:
    """outputs = intercept + basis @ coefficients + an effect of each group + noise."""

    intercept: Float[np.ndarray, " outputs"]
    coefficients: Float[np.ndarray, "terms outputs"]
    centered_basis: Float[np.ndarray, "episodes terms"]
    residuals: Float[np.ndarray, "episodes outputs"]  # times the square roots of the weights
    ridges: Float[np.ndarray, " outputs"]

    def compute_standard_errors(
        self, basis: Float[np.ndarray, "count terms"], output: int
    ) -> Float[np.ndarray, " count"]:
        """Return the standard error of `basis @ coefficients` for one output.

        The sandwich estimate allows for noise that varies with the latent, as it does where episodes start to fail.
        """
        design = self.centered_basis
        squared_residuals = self.residuals[:, output] ** 2
        penalty = self.ridges[output] * np.eye(design.shape[1])
        sensitivity = np.linalg.solve(design.T @ design + penalty, basis.T)
        noise = (design.T * squared_residuals) @ design + squared_residuals.mean() * penalty
        return np.sqrt(np.maximum((sensitivity * (noise @ sensitivity)).sum(0), 0))


def fit_ridge(
    basis: Float[np.ndarray, "episodes terms"],
    outputs: Float[np.ndarray, "episodes outputs"],
    weights: Float[np.ndarray, " episodes"],
    groups: Int[np.ndarray, " episodes"],
    max_ridge: float = np.inf,
) -> RidgeFit:
    """Fit each output with the ridge penalty of highest marginal likelihood, up to `max_ridge`.

    Episodes with the same value in `groups` share an initial state, whose effect is subtracted. It remains as noise
    in the group `UNPAIRED`, which therefore counts less for the slopes, and more for the intercept.
    """
    is_unpaired = groups == UNPAIRED
    fit = _fit_within_groups(basis, outputs, weights, groups, weights, max_ridge)
    if is_unpaired.all() or not is_unpaired.any():
        return fit
    paired_variance, unpaired_variance = (fit.residuals[rows].var(0) for rows in (~is_unpaired, is_unpaired))
    ratios = np.divide(paired_variance, unpaired_variance, np.ones_like(paired_variance), where=unpaired_variance > 0)
    unpaired_weight = np.clip(ratios, _MIN_UNPAIRED_WEIGHT, 1).mean()
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    design_effects = np.where(is_unpaired, 1, 1 + (sizes[group_indices] - 1) * (1 - unpaired_weight))
    slope_weights = weights * np.where(is_unpaired, unpaired_weight, 1)
    return _fit_within_groups(basis, outputs, slope_weights, groups, weights / design_effects, max_ridge)


def _fit_within_groups(
    basis: Float[np.ndarray, "episodes terms"],
    outputs: Float[np.ndarray, "episodes outputs"],
    weights: Float[np.ndarray, " episodes"],
    groups: Int[np.ndarray, " episodes"],
    intercept_weights: Float[np.ndarray, " episodes"],
    max_ridge: float,
) -> RidgeFit:
    _, group_indices, sizes = np.unique(groups, return_inverse=True, return_counts=True)

    def center_and_weight(values: Float[np.ndarray, "episodes size"]) -> Float[np.ndarray, "episodes size"]:
        sums = np.zeros((len(sizes), values.shape[1]))
        np.add.at(sums, group_indices, weights[:, None] * values)
        means = sums / np.bincount(group_indices, weights)[:, None]
        return np.sqrt(weights)[:, None] * (values - means[group_indices])

    design = center_and_weight(basis)
    targets = center_and_weight(outputs)
    degrees_of_freedom = len(groups) - len(sizes)
    eigenvalues, eigenvectors = np.linalg.eigh(design.T @ design)
    eigenvalues = np.maximum(eigenvalues, 0)
    projected = eigenvectors.T @ (design.T @ targets)

    choices = _RIDGE_CHOICES[max_ridge >= _RIDGE_CHOICES]
    penalized = eigenvalues + choices[:, None]
    unexplained = np.maximum((targets**2).sum(0) - (1 / penalized) @ projected**2, np.finfo(float).tiny)
    log_determinants = np.log(penalized / choices[:, None]).sum(1, keepdims=True)
    ridges = choices[(degrees_of_freedom * np.log(unexplained) + log_determinants).argmin(0)]

    coefficients = eigenvectors @ (projected / (eigenvalues[:, None] + ridges))
    bessel_factors = np.sqrt(sizes / np.maximum(sizes - 1, 1))[group_indices, None]
    residuals = (targets - design @ coefficients) * bessel_factors
    intercept = np.average(outputs - basis @ coefficients, 0, intercept_weights)
    return RidgeFit(intercept, coefficients, design, residuals, ridges)
