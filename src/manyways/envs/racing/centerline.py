"""Resampling, smoothing and generation of track centerlines."""

from functools import cache
from typing import TypeAlias

import numpy as np
from jaxtyping import Complex, Float
from scipy.interpolate import CubicSpline
from scipy.ndimage import gaussian_filter1d
from scipy.spatial import KDTree

Centerline: TypeAlias = Float[np.ndarray, "points 4"]  # x, y, right width, left width

SMOOTHING_SIGMA = 2.5  # meters; without smoothing, survey noise appears as high curvature
LONG_SEGMENT_RATIO = 4  # a segment this many times longer than its neighbors is a straight
# Constraints on generated tracks, in meters.
MIN_TURN_RADIUS = 14
SLOW_TURN_RADIUS = 35  # a track has a tighter turn than this in each direction
MIN_CLEARANCE = 30  # between points that are at least CLEARANCE_ARC_LENGTH apart along the track
CLEARANCE_ARC_LENGTH = 70
LENGTH_RANGE = (700, 850)
HALF_WIDTH_RANGE = (6, 7)
POINTS_PER_SECTION = 24  # of each straight and each curve, before resampling


def compute_segment_lengths(points: Centerline) -> Float[np.ndarray, " points"]:
    """Return the distance from each point to the next on the closed loop."""
    return np.linalg.norm(np.roll(points[:, :2], -1, axis=0) - points[:, :2], axis=1)


def resample_centerline(points: Centerline) -> Centerline:
    """Return a smooth loop along `points`, centered on the origin, with about one point per meter."""
    points = points - [*points[:, :2].mean(axis=0), 0, 0]  # float32 is too coarse for map coordinates
    uniform_points = _resample_uniformly(_subdivide_straights(points))
    smooth = gaussian_filter1d(uniform_points, SMOOTHING_SIGMA, axis=0, mode="wrap")
    return _resample_uniformly(smooth)


def _subdivide_straights(points: Centerline) -> Centerline:
    """Add points along segments that are far longer than their neighbors, which a spline would otherwise curve."""
    lengths = compute_segment_lengths(points)
    neighbor_lengths = np.maximum(np.roll(lengths, 1), np.roll(lengths, -1))
    counts = np.where(
        lengths > LONG_SEGMENT_RATIO * neighbor_lengths, np.ceil(lengths / np.maximum(neighbor_lengths, 1.0)), 1
    ).astype(int)
    fractions = np.concatenate([np.arange(count) / count for count in counts])[:, None]
    return (1 - fractions) * points.repeat(counts, 0) + fractions * np.roll(points, -1, 0).repeat(counts, 0)


def _resample_uniformly(points: Centerline) -> Centerline:
    knots = np.concatenate([[0], np.cumsum(compute_segment_lengths(points))])
    sample_positions = np.linspace(0, knots[-1], round(knots[-1]), endpoint=False)
    closed = np.vstack([points, points[:1]])
    line = CubicSpline(knots, closed[:, :2], bc_type="periodic")(sample_positions)
    return np.column_stack([line, *(np.interp(sample_positions, knots, widths) for widths in closed[:, 2:].T)])


def compute_tangent_and_curvature(
    line: Centerline,
) -> tuple[Complex[np.ndarray, " points"], Float[np.ndarray, " points"]]:
    """Return the unit tangent (as a complex number) and the curvature at each point of a resampled line."""
    position = line[:, 0] + 1j * line[:, 1]
    outgoing = np.roll(position, -1) - position
    incoming = np.roll(outgoing, 1)
    return np.exp(1j * np.angle(incoming + outgoing)), np.angle(outgoing / incoming) / abs(outgoing)


@cache
def generate_centerline(number: int) -> Centerline:
    """Generate track `number`: sample rounded polygons until one meets the radius and clearance constraints."""
    rng = np.random.default_rng(number)
    while True:
        line = _sample_rounded_polygon(rng, clockwise=number % 2 == 1)
        _, curvature = compute_tangent_and_curvature(line)
        is_too_tight = abs(curvature).max() > 1 / MIN_TURN_RADIUS
        lacks_slow_turn = min(curvature.max(), -curvature.min()) < 1 / SLOW_TURN_RADIUS
        if is_too_tight or lacks_slow_turn:
            continue
        close_pairs = KDTree(line[:, :2]).query_pairs(MIN_CLEARANCE, output_type="ndarray")
        index_gaps = np.ptp(close_pairs, axis=1)
        if np.minimum(index_gaps, len(line) - index_gaps).max() < CLEARANCE_ARC_LENGTH:
            return line


def _sample_rounded_polygon(rng: np.random.Generator, clockwise: bool) -> Centerline:
    count = rng.integers(7, 11)
    angles = 2 * np.pi * (np.arange(count) + rng.uniform(-0.3, 0.3, count)) / count
    corners = rng.uniform(0.3, 1, count) * (1.5 * np.cos(angles) + (-1j if clockwise else 1j) * np.sin(angles))
    corners = np.roll(corners, -abs(corners - np.roll(corners, 1)).argmax())  # start on the longest side
    to_previous = np.roll(corners, 1) - corners
    to_next = np.roll(corners, -1) - corners
    cut_length = rng.uniform(0.3, 0.48, count) * np.minimum(abs(to_previous), abs(to_next))
    entries = corners + cut_length * to_previous / abs(to_previous)
    exits = corners + cut_length * to_next / abs(to_next)
    t = np.linspace(0, 1, POINTS_PER_SECTION, endpoint=False)[:, None]
    straights = (1 - t) * np.roll(exits, 1) + t * entries
    curves = (1 - t) ** 2 * entries + 2 * t * (1 - t) * corners + t**2 * exits  # quadratic Bezier
    loop = np.roll(np.concatenate([straights, curves]).T.ravel(), -POINTS_PER_SECTION // 2)
    loop *= rng.uniform(*LENGTH_RANGE) / abs(np.roll(loop, 1) - loop).sum()
    width = np.full(len(loop), rng.uniform(*HALF_WIDTH_RANGE))
    return resample_centerline(np.column_stack([loop.real, loop.imag, width, width]))
