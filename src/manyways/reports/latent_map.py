"""The data from which latent_map.js builds the map of latents."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from jaxtyping import Float

from manyways.core.formatting import format_number
from manyways.core.latents import Ball, Sphere
from manyways.policy.family import Family, Member
from manyways.reports.commands import CommandFormatter
from manyways.reports.labels import format_feature, format_results
from manyways.reports.latent_entries import LatentEntries, LatentEntry

MapKind = Literal["ball", "interval", "sphere", "features"]
Coordinates = Float[np.ndarray, "points dimensions"]  # each within [-1, 1]

_MAX_COLOR_FEATURES = 40
_SPHERE_ANCHOR_POSITION = (-1.0, 1.0)  # outside the ellipse, because the anchor is not on the sphere


def make_latent_map(family: Family, entries: LatentEntries, commands: CommandFormatter) -> dict[str, Any] | None:
    """Return the points and the series that can color them, or None if there is no point."""
    space = family.latents
    kind: MapKind
    points = [*entries.members.values(), *entries.samples]
    latents = np.array([point.latent for point in points]).reshape(-1, space.size)
    if isinstance(space, Ball):
        kind = "interval" if space.size == 1 else "ball"
        coordinates = np.pad(space.project(latents), ((0, 0), (0, 1 if space.size == 1 else 0)))
    elif isinstance(space, Sphere) and space.size == 3:
        kind = "sphere"
        coordinates = project_sphere(space.project(latents))
    else:
        kind = "features"
        points = entries.measured
        coordinates = project_principal_components(entries.stack_features(points) / entries.feature_scale)
    if not points:
        return None
    return {
        "kind": kind,
        "axisNames": _get_axis_names(family, entries.feature_names) if isinstance(space, Ball) else [],
        "points": [_describe_point(point, index, coordinates[index], commands) for index, point in enumerate(points)],
        "series": _list_color_series(points, entries),
    }


def project_sphere(latents: Float[np.ndarray, "points 3"]) -> Coordinates:
    """Apply the Hammer equal-area projection, scaled to the unit disk."""
    longitude = np.arctan2(latents[:, 1], latents[:, 0])
    latitude = np.arcsin(latents[:, 2].clip(-1, 1))
    denominator = np.sqrt(1 + np.cos(latitude) * np.cos(longitude / 2))
    coordinates = np.stack([np.cos(latitude) * np.sin(longitude / 2), np.sin(latitude)], 1) / denominator[:, None]
    return np.where(latents.any(1, keepdims=True), coordinates, _SPHERE_ANCHOR_POSITION)


def project_principal_components(feature_means: Float[np.ndarray, "points features"]) -> Coordinates:
    if not feature_means.size:
        return np.zeros((len(feature_means), 2))
    # A zero row and column guarantee two components, even for one latent or one feature.
    centered = np.pad(feature_means - feature_means.mean(0), ((0, 1), (0, 1)))
    coordinates = centered[:-1] @ np.linalg.svd(centered, full_matrices=False).Vh[:2].T
    coordinates -= (coordinates.max(0) + coordinates.min(0)) / 2
    return coordinates / (np.abs(coordinates).max() or 1)


def _get_axis_names(family: Family, feature_names: Sequence[str]) -> list[str]:
    if family.config["method"] == "preference" and family.latents.size == len(feature_names):
        return [f"preference for {name}" for name in feature_names]
    return [f"latent[{axis}]" for axis in range(family.latents.size)]


def _describe_point(
    entry: LatentEntry, index: int, coordinates: Float[np.ndarray, " dimensions"], commands: CommandFormatter
) -> dict[str, Any]:
    if entry.badge:
        code = f"family.act(obs, {entry.badge.name!r})"
    else:
        code = commands.format_add_member(f"latent-{index}", entry.latent)
    return {
        "coordinates": coordinates.tolist(),
        "clipIndex": entry.data_index,
        "badge": entry.badge and entry.badge._asdict(),
        "results": format_results(entry.results) if entry.results else "not measured",
        "code": code,
    }


def _list_color_series(points: Sequence[LatentEntry], entries: LatentEntries) -> list[dict[str, Any]]:
    """The first series is the return. A value is None where it was not measured."""
    results = [point.results or Member(point.latent) for point in points]
    returns = [result.mean_return for result in results]
    series: list[dict[str, Any]] = [{"name": "return", "values": returns, "texts": list(map(format_number, returns))}]
    for feature_index in entries.rank_features(entries.measured)[:_MAX_COLOR_FEATURES]:
        name = entries.feature_names[feature_index]
        values = [result.features.get(name) for result in results]
        texts = ["-" if value is None else format_feature(value) for value in values]
        series.append({"name": name, "values": values, "texts": texts})
    return series
