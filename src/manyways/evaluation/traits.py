"""Describes a latent by the features in which it differs most from a baseline, in the features' units."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from manyways.core.formatting import format_number
from manyways.evaluation.separation import FeatureResolution, shrink_mean_differences

_MAX_TRAITS = 2
_MIN_RATIO = 1.5  # a ratio nearer to 1 is clearer as a difference
_MIN_STANDARD_ERRORS = 2

_Features = Float[np.ndarray, "episodes features"]


def format_trait(
    feature_name: str, value: float, baseline_value: float, allows_ratio: bool, baseline_name: str = "the anchor"
) -> str:
    """Return "slip 0.19, 3.5x the anchor", or "side -0.31, 0.25 below the anchor" if a ratio has no meaning."""
    prefix = f"{feature_name} {format_number(value)}"
    if allows_ratio and min(value, baseline_value) > 0:
        ratio = value / baseline_value
        if max(ratio, 1 / ratio) >= _MIN_RATIO:
            return f"{prefix}, {float(f'{ratio:.2g}'):g}x {baseline_name}"
    direction = "above" if value > baseline_value else "below"
    return f"{prefix}, {format_number(abs(value - baseline_value))} {direction} {baseline_name}"


def describe_feature(
    features: _Features,
    baseline: _Features,
    column: int,
    feature_names: Sequence[str],
    resolution: FeatureResolution,
    baseline_name: str = "the anchor",
) -> str:
    baseline_value = float(baseline[:, column].mean())
    # A ratio to a value that is invisibly small would be large and arbitrary.
    allows_ratio = bool(resolution.is_magnitude[column] and baseline_value >= resolution.min_difference[column])
    value = float(features[:, column].mean())
    return format_trait(feature_names[column], value, baseline_value, allows_ratio, baseline_name)


def describe_traits(
    features: _Features,
    baseline: _Features,
    feature_names: Sequence[str],
    resolution: FeatureResolution,
    is_anchor: bool,
) -> str:
    """Describe the features (at most two) that differ visibly and significantly from the paired episodes `baseline`.

    Args:
        is_anchor: whether `baseline` is the anchor. Otherwise it is the best latent.
    """
    baseline_name = "the anchor" if is_anchor else "the best latent"
    differences = features - baseline[: len(features)]
    if not differences.any():
        return "optimizes the return only" if is_anchor else baseline_name
    magnitudes = np.abs(shrink_mean_differences(differences))
    std = differences.std(0)
    is_trait = magnitudes >= np.maximum(resolution.min_difference, _MIN_STANDARD_ERRORS * std / np.sqrt(len(features)))
    ranking = np.argsort(-magnitudes / np.hypot(resolution.min_difference, std), kind="stable")
    columns = ranking[is_trait[ranking]][:_MAX_TRAITS]
    traits = [
        describe_feature(features, baseline, index, feature_names, resolution, baseline_name) for index in columns
    ]
    return "; ".join(traits) or f"close to {baseline_name}"
