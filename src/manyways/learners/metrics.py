"""The metrics that every learner reports for an iteration."""

from collections.abc import Mapping

import jax.numpy as jnp
from jaxtyping import ArrayLike, Shaped

from manyways.core.method import Setup, TrainingStatistics
from manyways.core.transition import Transition

Metrics = Mapping[str, Shaped[ArrayLike, ""]]

# Compiled code returns the same keys in every iteration, so these flags say which values are defined.
_DEFINED_WHEN = {
    "anchor_has_returns": ("anchor_return",),
    "all_bins_have_returns": ("worst_return", "worst_quality"),
    "warmup_finished": ("entropy", "penalty", "temperature", "value_loss"),
}


def compute_rollout_metrics(transitions: Transition, statistics: TrainingStatistics, setup: Setup) -> Metrics:
    metrics = {
        "steps": transitions.valid.sum(),
        "episodes": transitions.ended.sum(),
        "return_sum": jnp.where(transitions.ended, transitions.earned, 0).sum(),
        "length_sum": jnp.where(transitions.ended, transitions.episode_step + 1, 0).sum(),
    }
    if setup.latents.anchor is None or setup.latents.region_count == 1:
        return metrics
    bin_has_returns = jnp.any(statistics.returns.fill_fraction > 0, axis=1)
    return metrics | {
        "anchor_has_returns": bin_has_returns[0],
        "all_bins_have_returns": bin_has_returns.all(),
        "anchor_return": statistics.returns.means[0].mean(),
        "worst_return": statistics.returns.means.mean((1, 2)).min(),
        "worst_quality": statistics.quality[1:].mean(1).min(),
    }


def drop_undefined_metrics(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return `metrics` without the flags of `_DEFINED_WHEN`, and without the values whose flag is false."""
    dropped = set(_DEFINED_WHEN)
    for flag, names in _DEFINED_WHEN.items():
        if not metrics.get(flag, True):
            dropped.update(names)
    return {name: value for name, value in metrics.items() if name not in dropped}
