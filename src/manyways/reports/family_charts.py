"""The Plotly figures of the family page. A function returns None if it has no data to plot."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from manyways.core.palette import get_series_color
from manyways.evaluation.episode_data import EvaluationData
from manyways.evaluation.statistics import compute_ci_half_width
from manyways.reports.charts import (
    GRAY,
    Figure,
    MetricsLog,
    Trace,
    downsample_metric,
    make_error_bars,
    make_figure,
    make_reference_line,
    make_trace,
)
from manyways.reports.latent_entries import Badge, LatentEntries

_CONTEXT_BIN_COUNT = 3
_SMALL_MARKER_SIZE = 7
_BADGE_MARKER_SIZE = 20
_BADGE_FONT = {"color": "#111", "size": 12}
_TRAINING_CURVES = (
    ("return", "all latents", get_series_color(0)),
    ("anchor_return", "anchor", get_series_color(2)),
    ("worst_return", "worst latents", get_series_color(1)),
)
_SELF_PLAY_CURVES = (("win_rate", "win rate against a random policy"), ("rating", "Elo rating"))


def make_quality_figure(entries: LatentEntries, floor: float) -> Figure | None:
    """Plot each latent's quality against the distance of its features from the mean of all plotted latents."""
    plotted = [entry for entry in entries.measured if entry.results and entry.results.quality is not None]
    if len(plotted) < 2:
        return None
    features = entries.stack_features(plotted) / entries.feature_scale
    distances = np.linalg.norm(features - features.mean(0), axis=1)
    qualities, half_widths = np.array(
        [(entry.results.quality, entry.results.quality_margin or 0) for entry in plotted if entry.results]
    ).T
    is_sample = np.array([entry.badge is None for entry in plotted])
    traces = []
    if is_sample.any():
        sample_trace = make_trace(
            "other latents",
            distances[is_sample],
            qualities[is_sample],
            GRAY,
            mode="markers",
            marker={"size": _SMALL_MARKER_SIZE},
            error_y=make_error_bars(half_widths[is_sample].tolist(), GRAY),
        )
        traces.append(sample_trace)
    for entry, distance, quality, half_width in zip(plotted, distances, qualities, half_widths, strict=True):
        if entry.badge:
            traces.append(_make_member_trace(entry.badge, [distance], [quality], [half_width]))
    floor_line = make_reference_line(floor, "quality floor")
    return make_figure(traces, "feature distance from the mean", "quality", shapes=[floor_line])


def make_context_figures(entries: LatentEntries, data: EvaluationData) -> list[Figure]:
    """Plot, for each randomized context, every member's return in the low, middle and high tercile."""
    member_returns = {
        entry.badge: data.episodes.returns[entry.data_index]
        for entry in entries.members.values()
        if entry.badge and entry.data_index is not None and entry.data_index < len(data.latents)
    }
    if not member_returns:
        return []
    figures = []
    for context_name, episode_values in data.env_info.episode_contexts.items():
        values = np.array(episode_values)
        bins = _bin_episodes(values)
        bin_centers = [values[indices].mean() for indices in bins]
        traces = []
        for badge, returns in member_returns.items():
            means = [returns[indices].mean() for indices in bins]
            half_widths = [compute_ci_half_width(returns[indices]) for indices in bins]
            traces.append(_make_member_trace(badge, bin_centers, means, half_widths))
        figures.append(make_figure(traces, context_name, "return"))
    return figures


def make_training_figure(metrics_log: MetricsLog, random_return: float | None) -> Figure | None:
    traces = []
    for metric, name, color in _TRAINING_CURVES:
        steps, values = downsample_metric(metrics_log, metric)
        if len(steps):
            traces.append(make_trace(name, steps, values, color, mode="lines+markers", marker={"size": 4}))
    if not traces:
        return None
    shapes = [] if random_return is None else [make_reference_line(random_return, "random policy")]
    return make_figure(traces, "training steps", "return", shapes=shapes)


def make_self_play_figures(metrics_log: MetricsLog) -> dict[str, Figure]:
    """Plot the win rate against the random policy and the rating, if the run had a pool. The keys are element ids."""
    figures = {}
    for metric, title in _SELF_PLAY_CURVES:
        steps, values = downsample_metric(metrics_log, metric)
        if len(steps):
            trace = make_trace(title, steps, values, get_series_color(0), mode="lines+markers", marker={"size": 4})
            figures[f"self-play-{metric}"] = make_figure([trace], "training steps", title)
    return figures


def _make_member_trace(badge: Badge, x: Sequence[float], y: Sequence[float], half_widths: Sequence[float]) -> Trace:
    return make_trace(
        badge.name,
        x,
        y,
        badge.color,
        mode="lines+markers+text",
        text=badge.letter,
        textfont=_BADGE_FONT,
        marker={"size": _BADGE_MARKER_SIZE},
        error_y=make_error_bars(list(map(float, half_widths)), badge.color),
    )


def _bin_episodes(context_values: Float[np.ndarray, " episodes"]) -> list[Int[np.ndarray, " bin_episodes"]]:
    """Return the episode indices of each bin: one bin per distinct value if there are few, else equal-sized bins."""
    distinct_values = np.unique(context_values)
    if len(distinct_values) <= _CONTEXT_BIN_COUNT:
        return [np.flatnonzero(context_values == value) for value in distinct_values]
    return np.array_split(context_values.argsort(), _CONTEXT_BIN_COUNT)
