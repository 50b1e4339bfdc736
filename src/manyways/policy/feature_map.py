"""A measured map from latents to mean features and quality, and its inverse. It uses NumPy only."""

import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
from jaxtyping import Float

from manyways.core.errors import InputError, make_unknown_name_error
from manyways.core.latents import Ball, split_half_axes
from manyways.storage.headers import StoredFeatureMap

KNOTS = np.arange(6) / 6
# Interaction terms grow with the square of the axis count, and beyond this count too few episodes support them.
_MAX_AXES_WITH_INTERACTIONS = 6

_CANDIDATE_COUNT = 4096
_POINTS_PER_AXIS = 101
_REFINEMENT_SCALES = (0.2, 0.1, 0.05, 0.02, 0.01, 0.003, 0.001)
_REFINEMENT_COUNT = 256
# Among latents that meet the targets, prefer those near the anchor. It biases a feature by about 0.1% of its range.
_TIE_BREAK_WEIGHT = 1e-3
_MAX_SILENT_MISS = 0.1  # as a fraction of the feature's range
_TABLE_ROWS = 21

Latents = Float[np.ndarray, "count latent"]


def compute_basis(latents: Latents) -> Float[np.ndarray, "count terms"]:
    """Return a linear spline basis for each half-axis, then the products of half-axes. It is 0 at the anchor."""
    half_axes = np.asarray(split_half_axes(latents), np.float64)
    axis_count = latents.shape[-1]
    splines = np.maximum(half_axes[..., None] - KNOTS, 0).reshape(len(latents), -1)
    if axis_count > _MAX_AXES_WITH_INTERACTIONS:
        return splines
    first, second = np.triu_indices(2 * axis_count, 1)
    is_other_axis = second != first + axis_count
    return np.concatenate([splines, half_axes[:, first[is_other_axis]] * half_axes[:, second[is_other_axis]]], -1)


@dataclass(frozen=True, eq=False)
class LatentModel:
    """Mean features and quality as linear functions of `compute_basis(latent)`."""

    space: Ball
    floor: float
    anchor_features: Float[np.ndarray, " features"]
    feature_coefficients: Float[np.ndarray, "terms features"]
    quality_coefficients: Float[np.ndarray, " terms"]  # of a lower confidence bound on the quality

    def predict_features(self, latents: Latents) -> Float[np.ndarray, "count features"]:
        return self.anchor_features + compute_basis(latents) @ self.feature_coefficients

    def predict_quality_bound(self, latents: Latents) -> Float[np.ndarray, " count"]:
        return 1 + compute_basis(latents) @ self.quality_coefficients

    @cached_property
    def feasible_latents(self) -> Latents:
        """A fixed, dense sample of the latents that meet the floor. It includes the anchor."""
        size = self.space.size
        on_axes = np.linspace(-1, 1, _POINTS_PER_AXIS)[:, None, None] * np.eye(size)
        sampled = self.space.sample(_CANDIDATE_COUNT, np.random.default_rng(0))
        return self._keep_feasible(np.concatenate([np.zeros((1, size)), on_axes.reshape(-1, size), sampled]))

    def sample_feasible(self, count: int, rng: np.random.Generator) -> Latents:
        return rng.choice(self.feasible_latents, count, replace=count > len(self.feasible_latents))

    def minimize(self, compute_cost: Callable[[Latents], Float[np.ndarray, " count"]]) -> Float[np.ndarray, " latent"]:
        """Return the latent of least cost that meets the floor, by a deterministic random search."""
        rng = np.random.default_rng(0)
        best = self.feasible_latents[compute_cost(self.feasible_latents).argmin()]
        for scale in _REFINEMENT_SCALES:
            offsets = scale * rng.normal(size=(_REFINEMENT_COUNT, self.space.size))
            offsets *= rng.random(offsets.shape) < 2 / self.space.size  # sparse steps succeed in many dimensions
            candidates = np.concatenate([best[None], self._keep_feasible(self.space.project(best + offsets))])
            best = candidates[compute_cost(candidates).argmin()]
        return best

    def find_extreme_latents(self) -> Float[np.ndarray, "2 features latent"]:
        """Return, among `feasible_latents`, the one that minimizes and the one that maximizes each feature."""
        features = self.predict_features(self.feasible_latents)
        return self.feasible_latents[np.stack([features.argmin(0), features.argmax(0)])]

    def _keep_feasible(self, latents: Latents) -> Latents:
        return latents[self.predict_quality_bound(latents) >= self.floor].astype(np.float32)


@dataclass(frozen=True, eq=False)
class FeatureMap:
    """Which mean features a family reaches at the quality floor, and with which latents."""

    model: LatentModel
    ranges: Mapping[str, tuple[float, float]]  # in the order of the model's features
    unmoved_features: tuple[str, ...]  # whose range is too narrow to see, or no wider than its measurement error
    episode_std: Float[np.ndarray, " features"]  # between episodes of one latent from one initial state
    step_std: Float[np.ndarray, " features"]  # over all steps
    episode_count: int
    episode_correlation: Float[np.ndarray, "features features"] | None = None  # None if there are too many features

    def find_latent(self, targets: Mapping[str, float]) -> Float[np.ndarray, " latent"]:
        """Return the latent at the floor whose features are nearest to `targets`, and warn if they are far."""
        self.check_targets(targets)
        latent = self.find_nearest_latent(targets)
        predicted = self.predict_features(latent)
        misses = [abs(predicted[name] - value) / self._get_width(name) for name, value in targets.items()]
        if max(misses, default=0) > _MAX_SILENT_MISS:
            nearest = ", ".join(f"{name}={predicted[name]:.3g}" for name in targets)
            warnings.warn(
                f"No latent meets these targets at a quality of {self.model.floor:g}. The nearest has {nearest}.",
                stacklevel=3,
            )
        return latent

    def find_nearest_latent(self, targets: Mapping[str, float]) -> Float[np.ndarray, " latent"]:
        """Minimize the squared distance to `targets`, each in units of its range. Targets may be out of range."""
        columns = [list(self.ranges).index(name) for name in targets]
        values = np.array(list(targets.values()), np.float64)
        widths = np.array([self._get_width(name) for name in targets])

        def compute_cost(latents: Latents) -> Float[np.ndarray, " count"]:
            misses = (self.model.predict_features(latents)[:, columns] - values) / widths
            return (misses**2).sum(-1) + _TIE_BREAK_WEIGHT * (latents**2).sum(-1)

        return self.model.minimize(compute_cost)

    def predict_features(self, latent: Float[np.ndarray, " latent"]) -> dict[str, float]:
        return dict(zip(self.ranges, self.model.predict_features(latent[None])[0].tolist(), strict=True))

    @property
    def episode_covariance(self) -> Float[np.ndarray, "features features"]:
        correlation = np.eye(len(self.ranges)) if self.episode_correlation is None else self.episode_correlation
        return np.outer(self.episode_std, self.episode_std) * correlation

    def check_targets(self, targets: Mapping[str, float]) -> None:
        """Raise an InputError unless `targets` maps feature names to numbers within their ranges."""
        if not isinstance(targets, Mapping):
            raise InputError(f"targets must map feature names to numbers, like {{'speed': 25}}; got {targets!r:.80}.")
        for name, value in targets.items():
            if name not in self.ranges:
                raise make_unknown_name_error("feature", name, self.ranges)
            if not isinstance(value, Real) or not math.isfinite(value):
                raise InputError(f"The target for {name!r} must be a finite number; got {value!r:.80}.")
            low, high = self.ranges[name]
            if low <= value <= high:
                continue
            reason = " This feature did not move in training." if name in self.unmoved_features else ""
            raise InputError(
                f"The target {name}={value:g} is outside the range {low:g} to {high:g} that the family reaches at a "
                f"quality of {self.model.floor:g}.{reason} Training with a lower `quality` widens the range."
            )

    def as_json(self) -> dict[str, Any]:
        """Return the ranges, the model, and a table from targets to latents for each feature that moved."""
        names = [name for name in self.ranges if name not in self.unmoved_features]
        document = self.to_stored().model_dump(mode="json", exclude={"episode_correlation"})
        return document | {"tables": {name: self._tabulate(name) for name in names}}

    def to_stored(self) -> StoredFeatureMap:
        return StoredFeatureMap(
            floor=self.model.floor,
            ranges=dict(self.ranges),
            unmoved_features=list(self.unmoved_features),
            anchor_features=self.model.anchor_features.tolist(),
            feature_coefficients=self.model.feature_coefficients.tolist(),
            quality_coefficients=self.model.quality_coefficients.tolist(),
            episode_std=self.episode_std.tolist(),
            step_std=self.step_std.tolist(),
            episode_count=self.episode_count,
            episode_correlation=None if self.episode_correlation is None else self.episode_correlation.tolist(),
        )

    @classmethod
    def from_stored(cls, stored: StoredFeatureMap, space: Ball) -> Self:
        term_count = compute_basis(np.zeros((1, space.size))).shape[1]
        feature_count = len(stored.ranges)
        model = LatentModel(
            space=space,
            floor=stored.floor,
            anchor_features=np.reshape(stored.anchor_features, feature_count),
            feature_coefficients=np.reshape(stored.feature_coefficients, (term_count, feature_count)),
            quality_coefficients=np.reshape(stored.quality_coefficients, term_count),
        )
        correlation = stored.episode_correlation
        return cls(
            model=model,
            ranges=stored.ranges,
            unmoved_features=tuple(stored.unmoved_features),
            episode_std=np.reshape(stored.episode_std, feature_count),
            step_std=np.reshape(stored.step_std, feature_count),
            episode_count=stored.episode_count,
            episode_correlation=None if correlation is None else np.reshape(correlation, (feature_count,) * 2),
        )

    def _tabulate(self, name: str) -> list[dict[str, Any]]:
        """Return latents for evenly spaced targets of one feature, with the other features free."""
        targets = np.linspace(*self.ranges[name], _TABLE_ROWS).tolist()
        return [{"target": target, "latent": self.find_nearest_latent({name: target}).tolist()} for target in targets]

    def _get_width(self, name: str) -> float:
        low, high = self.ranges[name]
        return high - low or 1.0
