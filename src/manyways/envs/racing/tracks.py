"""Tracks as lookup tables with one row per meter, so that the cost of a step is independent of track length."""

from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Shaped

from manyways.envs.racing import physics
from manyways.envs.racing.centerline import Centerline, compute_segment_lengths, compute_tangent_and_curvature
from manyways.envs.racing.state import TrackPosition
from manyways.envs.scalar_types import FloatScalar, IntScalar

# Preview distances, in meters ahead. The farthest is about the distance needed to slow from top speed for a hairpin.
CURVATURE_DISTANCES = np.array([0, 5, 10, 16, 23, 31, 40, 50, 62, 76, 92, 112, 140])
BEARING_DISTANCES = np.array([10, 20, 40, 70])
WIDTH_DISTANCES = np.array([15, 40])
PREVIEW_SIZE = len(CURVATURE_DISTANCES) - 1 + len(BEARING_DISTANCES) + 2 * len(WIDTH_DISTANCES)
# These bring the previews to a magnitude of about 1.
CURVATURE_SCALE = 30
WIDTH_SCALE = 10
# Lower bound on 1 - curvature * offset, which reaches 0 at a turn's center.
MIN_ARC_SCALE = 0.3
MIN_CURVATURE = 1e-3  # keeps the speed limit finite on straights


class Waypoint(NamedTuple):
    """One row of a track's table."""

    x: Float[Array, "*batch"]
    y: Float[Array, "*batch"]
    cos: Float[Array, "*batch"]
    sin: Float[Array, "*batch"]
    curvature: Float[Array, "*batch"]
    right_width: Float[Array, "*batch"]
    left_width: Float[Array, "*batch"]
    speed_limit: Float[Array, "*batch"]  # the friction-limited speed along the centerline, at a grip of 1


class Tracks:
    """Several centerlines in one table. `track` indexes them, and `arc_length` is in meters, modulo the lap length."""

    def __init__(self, centerlines: Sequence[Centerline]) -> None:
        self.centerlines = list(centerlines)
        self.lengths = np.array([compute_segment_lengths(line).sum() for line in centerlines], np.float32)
        self._row_counts = np.array([len(line) for line in centerlines], np.int32)
        self._first_rows = np.cumsum(self._row_counts, dtype=np.int32) - self._row_counts
        self._waypoints = np.concatenate([_build_waypoint_table(line) for line in centerlines], dtype=np.float32)
        self._previews = np.concatenate([_build_preview_table(line) for line in centerlines], dtype=np.float32)

    def get_length(self, track: IntScalar) -> FloatScalar:
        return _select_for_track(self.lengths, track)

    def wrap_distance(self, track: IntScalar, distance: Float[Array, "*batch"]) -> Float[Array, "*batch"]:
        """Return `distance` modulo the lap length, within half a lap of zero."""
        length = self.get_length(track)
        return distance - length * jnp.floor(distance / length + 0.5)

    def get_waypoint(
        self, track: IntScalar, arc_length: Float[Array, "*batch"]
    ) -> tuple[Waypoint, Float[Array, "*batch"]]:
        """Return the nearest waypoint, and the signed distance from it to `arc_length`."""
        row, remainder = self._find_nearest_row(track, arc_length)
        return Waypoint(*jnp.moveaxis(_take_rows(self._waypoints, row), -1, 0)), remainder

    def get_preview(self, track: IntScalar, arc_length: Float[Array, "*batch"]) -> Float[Array, "*batch preview"]:
        """Return the geometry of the road ahead, in the centerline's frame and scaled to about 1."""
        return _take_rows(self._previews, self._find_nearest_row(track, arc_length)[0])

    def to_cartesian(
        self, track: IntScalar, arc_length: Float[Array, "*batch"], offset: Float[Array, "*batch"]
    ) -> tuple[Float[Array, "*batch"], Float[Array, "*batch"], Waypoint]:
        """Convert track coordinates to x and y. Also return the nearest waypoint."""
        waypoint, remainder = self.get_waypoint(track, arc_length)
        remainder *= 1 - waypoint.curvature * offset
        x = waypoint.x + remainder * waypoint.cos - offset * waypoint.sin
        y = waypoint.y + remainder * waypoint.sin + offset * waypoint.cos
        return x, y, waypoint

    def project_point(self, track: IntScalar, x: FloatScalar, y: FloatScalar, estimate: FloatScalar) -> TrackPosition:
        """Project a point onto the centerline near `estimate`.

        The search is local, so a car never jumps to another part of the track that passes close by.
        """
        waypoint, remainder = self.get_waypoint(track, estimate)
        dx = x - waypoint.x
        dy = y - waypoint.y
        ahead = dx * waypoint.cos + dy * waypoint.sin
        offset = dy * waypoint.cos - dx * waypoint.sin
        ahead /= jnp.maximum(1 - waypoint.curvature * offset, MIN_ARC_SCALE)
        turn_angle = waypoint.curvature * ahead
        arc_length = estimate - remainder + ahead
        length = self.get_length(track)
        inverse_norm = 1 / jnp.sqrt(1 + turn_angle * turn_angle)
        return TrackPosition(
            arc_length=arc_length - length * jnp.floor(arc_length / length),
            offset=offset,
            cos=inverse_norm * (waypoint.cos - turn_angle * waypoint.sin),
            sin=inverse_norm * (waypoint.sin + turn_angle * waypoint.cos),
            left_width=waypoint.left_width,
            right_width=waypoint.right_width,
            curvature=waypoint.curvature,
        )

    def _find_nearest_row(
        self, track: IntScalar, arc_length: Float[Array, "*batch"]
    ) -> tuple[Int[Array, "*batch"], Float[Array, "*batch"]]:
        count = _select_for_track(self._row_counts, track)
        spacing = self.get_length(track) / count
        nearest = jnp.floor(arc_length / spacing + 0.5)
        row = nearest - count * jnp.floor((nearest + 0.5) / count)
        return _select_for_track(self._first_rows, track) + row.astype(jnp.int32), arc_length - nearest * spacing


def _take_rows(
    table: Float[np.ndarray, "rows ..."] | Int[np.ndarray, " rows"], row: Int[Array, "*batch"]
) -> Shaped[Array, "..."]:
    return jnp.take(table, row, axis=0, mode="clip")


def _select_for_track(values: Shaped[np.ndarray, " tracks"], track: IntScalar) -> Shaped[Array, ""]:
    return values[0] if len(values) == 1 else _take_rows(values, track)


def _build_waypoint_table(line: Centerline) -> Float[np.ndarray, "points 8"]:
    tangent, curvature = compute_tangent_and_curvature(line)
    return np.column_stack(
        [line[:, :2], tangent.real, tangent.imag, curvature, line[:, 2:], _compute_speed_limits(curvature)]
    )


def _compute_speed_limits(curvature: Float[np.ndarray, " points"]) -> Float[np.ndarray, " points"]:
    """Return the highest speeds from which the car can brake, within its friction circle, for every later turn."""
    grip = physics.FRONT_FRICTION * physics.GRAVITY
    abs_curvature = np.maximum(abs(curvature), MIN_CURVATURE)
    squared_speeds = grip / abs_curvature
    slowest = int(squared_speeds.argmin())
    for row in range(slowest - 1, slowest - len(abs_curvature), -1):
        next_squared_speed = squared_speeds[row + 1]
        deceleration = max(grip**2 - (next_squared_speed * abs_curvature[row]) ** 2, 0.0) ** 0.5
        squared_speeds[row] = min(squared_speeds[row], next_squared_speed + 2 * deceleration)
    return np.sqrt(squared_speeds)


def _build_preview_table(line: Centerline) -> Float[np.ndarray, "points preview"]:
    def gather_ahead(
        values: Shaped[np.ndarray, "points ..."], distances: Int[np.ndarray, " distances"]
    ) -> Shaped[np.ndarray, "points distances ..."]:
        return values[(np.arange(len(line))[:, None] + distances) % len(line)]

    tangent, curvature = compute_tangent_and_curvature(line)
    cumulative_turn = np.cumsum(np.resize(curvature, len(line) + CURVATURE_DISTANCES[-1]))
    preview_rows = np.arange(len(line))[:, None] + CURVATURE_DISTANCES
    mean_curvature = np.diff(cumulative_turn[preview_rows]) / np.diff(CURVATURE_DISTANCES)
    position = line[:, 0] + 1j * line[:, 1]
    bearings = np.angle((gather_ahead(position, BEARING_DISTANCES) - position[:, None]) / tangent[:, None])
    widths = gather_ahead(line[:, 2:], WIDTH_DISTANCES).reshape(len(line), -1)
    return np.column_stack([CURVATURE_SCALE * mean_curvature, bearings, widths / WIDTH_SCALE])
