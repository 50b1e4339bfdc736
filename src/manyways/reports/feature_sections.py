"""The data of two sections: the members' feature means, and the feature ranges with their targets."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from manyways.policy.feature_map import FeatureMap
from manyways.reports.commands import CommandFormatter
from manyways.reports.labels import format_feature
from manyways.reports.latent_entries import Badge, LatentEntries

_MAX_TABLE_FEATURES = 10
_MIN_COLOR_RANGE = 0.25  # in feature standard deviations, so that negligible differences get pale colors
_MAX_NAMED_RANGES = 32
_MAX_UNNAMED_RANGES = 6  # an observation can have hundreds of entries, and each slider takes a search per step
_MIN_MARK_DISTANCE = 8  # percent of the axis: a badge's width on a phone
_TARGET_STEPS = 11
_TARGET_DIGITS = 3  # significant digits of the range's width
_MAX_PREDICTED_FEATURES = 6


class MeanCell(NamedTuple):
    badge: Badge
    text: str
    offset: float  # from the members' mean, within [-1, 1]


class RangeMark(NamedTuple):
    badge: Badge
    text: str
    position: float  # percent of the axis
    lane: int  # marks that would overlap are stacked


class RangeRow(NamedTuple):
    name: str
    low: float
    high: float
    has_moved: bool
    low_position: float
    high_position: float
    anchor_text: str
    anchor_position: float
    marks: list[RangeMark]


def tabulate_feature_means(entries: LatentEntries) -> dict[str, list[MeanCell]]:
    """Return each member's mean of the features that differ most between members. It needs two members."""
    members = entries.measured_members
    if len(members) < 2:
        return {}
    means = entries.stack_features(members)
    offsets = (means - means.mean(0)) / entries.feature_scale
    offsets /= np.maximum(np.abs(offsets).max(0), _MIN_COLOR_RANGE)
    return {
        entries.feature_names[column]: [
            MeanCell(entry.badge, format_feature(means[row, column]), float(offsets[row, column]))
            for row, entry in enumerate(members)
            if entry.badge
        ]
        for column in entries.rank_features(members)[:_MAX_TABLE_FEATURES]
    }


def list_range_rows(feature_map: FeatureMap, entries: LatentEntries, is_unnamed: bool) -> list[RangeRow]:
    """Return named features in their own order, or else the observation entries with the widest ranges."""
    names = list(feature_map.ranges)
    if is_unnamed:
        widths = np.array([high - low for low, high in feature_map.ranges.values()]) / feature_map.step_std
        widths *= [name not in feature_map.unmoved_features for name in names]
        names = [names[index] for index in np.argsort(-widths, kind="stable")[:_MAX_UNNAMED_RANGES]]
    return [_build_range_row(feature_map, entries, name) for name in names[:_MAX_NAMED_RANGES]]


def tabulate_targets(
    feature_map: FeatureMap, rows: Sequence[RangeRow], commands: CommandFormatter
) -> list[dict[str, Any]]:
    """Return the slider's steps for each feature that moved."""
    moved_names = [row.name for row in rows if row.has_moved]

    def describe_step(name: str, target: float) -> dict[str, str]:
        latent = feature_map.find_nearest_latent({name: target})
        predicted = feature_map.predict_features(latent)
        shown_names = list(dict.fromkeys([name, *moved_names]))[:_MAX_PREDICTED_FEATURES]
        target_text = f"{target:.12g}"
        return {
            "target": target_text,
            "latent": f"[{', '.join(f'{round(value, 3) + 0.0:g}' for value in latent.tolist())}]",
            "predicted": ", ".join(f"{other} {format_feature(predicted[other])}" for other in shown_names),
            "command": commands.format_target(name, target_text),
        }

    return [
        {"name": name, "steps": [describe_step(name, target) for target in list_targets(*feature_map.ranges[name])]}
        for name in moved_names
    ]


def list_targets(low: float, high: float) -> list[float]:
    """Return evenly spaced, rounded targets from `low` to `high`. None is outside the range, which `target` rejects."""
    decimals = _TARGET_DIGITS - 1 - math.floor(math.log10(high - low))
    return (np.linspace(low, high, _TARGET_STEPS).round(decimals).clip(low, high) + 0.0).tolist()


def _build_range_row(feature_map: FeatureMap, entries: LatentEntries, name: str) -> RangeRow:
    low, high = feature_map.ranges[name]
    anchor_value = feature_map.predict_features(feature_map.model.space.anchor)[name]
    member_values = []
    for entry in entries.members.values():
        if entry.badge and entry.results and name in entry.results.features:
            member_values.append((entry.results.features[name], entry.badge))
            if not entry.latent.any():  # a measured anchor has one value on the page
                anchor_value = entry.results.features[name]
    values = [low, high, anchor_value, *(value for value, _ in member_values)]

    def get_position(value: float) -> float:
        width = max(values) - min(values)
        return 100 * (value - min(values)) / width if width else 50.0

    marks: list[RangeMark] = []
    for value, badge in sorted(member_values):
        position = get_position(value)
        occupied_lanes = {mark.lane for mark in marks if position - mark.position < _MIN_MARK_DISTANCE}
        lane = min(set(range(len(marks) + 1)) - occupied_lanes)
        marks.append(RangeMark(badge, format_feature(value), position, lane))
    return RangeRow(
        name=name,
        low=low,
        high=high,
        has_moved=name not in feature_map.unmoved_features and high > low,
        low_position=get_position(low),
        high_position=get_position(high),
        anchor_text=format_feature(anchor_value),
        anchor_position=get_position(anchor_value),
        marks=marks,
    )
