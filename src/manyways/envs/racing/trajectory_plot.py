"""Plots the racing lines of several episodes on a map of their track."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Bool, Complex, Float, UInt8
from PIL import Image

from manyways.core.errors import InputError
from manyways.core.palette import get_series_color
from manyways.envs.racing.centerline import Centerline
from manyways.envs.racing.rendering import (
    BRAKING_COLOR,
    BRAKING_PEDAL,
    GRASS_COLOR,
    KMH_PER_MPS,
    ROAD_COLOR,
    Canvas,
    draw_road,
)
from manyways.envs.racing.state import State
from manyways.envs.racing.tracks import Tracks

SPEED_COLORS = np.array([(90, 110, 255), (40, 200, 235), (90, 230, 130), (255, 240, 70)])
MAX_MAP_ASPECT_RATIO = 0.6  # height / width


class HasTracks(Protocol):
    """The part of `Racing` that the plot uses."""

    @property
    def tracks(self) -> Tracks: ...


class _Lap(NamedTuple):
    points: Complex[np.ndarray, " steps"]
    speed: Float[np.ndarray, " steps"]
    braking: Bool[np.ndarray, " steps"]
    seconds: float


def racing_lines(env: HasTracks, runs: Mapping[str, State], width: int = 1200) -> UInt8[np.ndarray, "height width 3"]:
    """Plot all `runs` on one map, then each in its own panel, colored by speed and red under braking.

    A run is the states of one episode, stacked on a leading axis. Its last complete lap is plotted, or the entire
    episode if it has none.
    """
    track_indices = {int(run.track[0]) for run in runs.values()}
    if len(track_indices) != 1:
        raise InputError(f"racing_lines expects `runs` on one track, got {len(track_indices)} tracks.")
    line = env.tracks.centerlines[track_indices.pop()]
    laps = {name: _extract_last_lap(run) for name, run in runs.items()}
    speeds = np.concatenate([lap.speed for lap in laps.values()])
    min_speed = float(speeds.min())
    max_speed = float(speeds.max())

    overview = _render_map(line, 2 * width, text_height=130)
    panels = []
    for index, (name, lap) in enumerate(laps.items()):
        color = get_series_color(index)
        overview.painter.line(overview.to_pixels(lap.points), color, 4, joint="curve")
        panel = _render_map(line, width, text_height=60)
        _draw_lap(panel, lap, min_speed, max_speed)
        panel.painter.rectangle([16, 14, 56, 42], ROAD_COLOR)
        panel.painter.line([20, 28, 52, 28], color, 8)
        panel.draw_text(68, 12, f"{name}    " + (f"{lap.seconds:.2f} s" if lap.seconds else "no full lap"))
        panels.append(panel.image)
    _draw_legend(overview, min_speed, max_speed)

    overview_height = overview.image.height
    panel_height = panels[0].height
    row_count = (len(panels) + 1) // 2
    figure = Image.new("RGB", (2 * width, overview_height + panel_height * row_count), GRASS_COLOR)
    figure.paste(overview.image)
    for index, image in enumerate(panels):
        figure.paste(image, (index % 2 * width, overview_height + index // 2 * panel_height))
    return np.array(figure.reduce(2))


def _extract_last_lap(run: State) -> _Lap:
    laps = np.asarray(run.timing.laps)
    first, last = np.searchsorted(laps, [laps[-1] - 1, laps[-1]]) if laps[-1] else (0, len(laps))
    x, y, _, _, forward_speed, lateral_speed, _ = (np.asarray(values)[first : last + 1] for values in run.car)
    braking = np.asarray(run.pedal)[first : last + 1] < BRAKING_PEDAL
    return _Lap(x + 1j * y, np.hypot(forward_speed, lateral_speed), braking, float(run.timing.last_lap[-1]))


def _render_map(line: Centerline, width: int, text_height: int) -> Canvas:
    """Render the entire track, leaving `text_height` pixels above it."""
    low = line[:, :2].min(axis=0)
    high = line[:, :2].max(axis=0)
    span = high - low + 2 * line[:, 2:].max() + 20
    scale = width / max(span[0], span[1] / MAX_MAP_ASPECT_RATIO)
    image = Image.new("RGB", (width, round(span[1] * scale) + text_height), GRASS_COLOR)
    canvas = Canvas(image, complex(*(low + high) / 2) + 0.5j * text_height / scale, scale)
    draw_road(canvas, line)
    return canvas


def _draw_lap(canvas: Canvas, lap: _Lap, min_speed: float, max_speed: float) -> None:
    colors = _interpolate_speed_colors((lap.speed - min_speed) / max(max_speed - min_speed, 1e-6))
    pixels = canvas.to_pixels(lap.points)
    painter = canvas.painter
    for step in range(1, len(pixels)):
        painter.line(pixels[step - 1 : step + 1], BRAKING_COLOR if lap.braking[step] else colors[step], 7)


def _interpolate_speed_colors(fractions: Float[np.ndarray, " steps"]) -> list[tuple[int, ...]]:
    stops = np.linspace(0, 1, len(SPEED_COLORS))
    channels = [np.interp(fractions, stops, channel).astype(int).tolist() for channel in SPEED_COLORS.T]
    return list(zip(*channels, strict=True))


def _draw_legend(canvas: Canvas, min_speed: float, max_speed: float) -> None:
    painter = canvas.painter
    canvas.draw_text(20, 24, f"{KMH_PER_MPS * min_speed:.0f} km/h")
    for x, color in enumerate(_interpolate_speed_colors(np.linspace(0, 1, 240)), 140):
        painter.line([x, 28, x, 52], color)
    canvas.draw_text(394, 24, f"{KMH_PER_MPS * max_speed:.0f} km/h")
    painter.rectangle([560, 28, 610, 52], BRAKING_COLOR)
    canvas.draw_text(622, 24, "braking")
