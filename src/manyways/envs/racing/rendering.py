"""Renders one frame of a race, centered on the agent's car. States must hold NumPy arrays."""

from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Complex, UInt8
from PIL import Image, ImageDraw, ImageFont

from manyways.envs.racing import physics
from manyways.envs.racing.centerline import Centerline, compute_tangent_and_curvature
from manyways.envs.racing.state import State
from manyways.envs.racing.tracks import Tracks

GRASS_COLOR = "#dfe8d5"
ROAD_COLOR = "#3b3f46"
EDGE_COLOR = "#ffffff"
TEXT_COLOR = "#1d2025"
BRAKING_COLOR = "#ff3b30"
AGENT_COLOR = "#ffc933"
RIVAL_COLOR = "#7fb2e5"
BRAKING_PEDAL = -0.1  # pedal values below this are shown as braking
KMH_PER_MPS = 3.6
_DASH_ROWS = 5  # centerline rows in one dash of the road's edge


class Canvas(NamedTuple):
    """An image at twice the final size, for anti-aliasing. Points are complex numbers in meters."""

    image: Image.Image
    center: complex
    scale: float  # pixels per meter

    @property
    def painter(self) -> ImageDraw.ImageDraw:
        return ImageDraw.Draw(self.image)

    def to_pixels(self, points: Complex[np.ndarray, " points"]) -> list[tuple[float, float]]:
        pixels = (points - self.center).conj() * self.scale + complex(*self.image.size) / 2
        return list(zip(pixels.real.tolist(), pixels.imag.tolist(), strict=True))

    def draw_text(self, x: float, y: float, text: str) -> None:
        self.painter.text((x, y), text, TEXT_COLOR, _load_font())


@cache
def _load_font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(26)


def render_frame(tracks: Tracks, state: State) -> UInt8[np.ndarray, "height width 3"]:
    car = state.car
    timing = state.timing
    line = tracks.centerlines[int(state.track)]
    position = complex(car.x, car.y)
    heading = complex(car.cos, car.sin)
    canvas = Canvas(Image.new("RGB", (800, 600), GRASS_COLOR), position, 9.0)
    draw_road(canvas, line)

    tangent, _ = compute_tangent_and_curvature(line)
    rival_rows = (state.origin + state.rivals.distance) / tracks.lengths[int(state.track)] * len(line)
    points = line[:, 0] + 1j * line[:, 1]
    centers = np.interp(rival_rows, range(len(line)), points, period=len(line))
    headings = np.interp(rival_rows, range(len(line)), tangent, period=len(line))
    for center, rival_heading, offset in zip(centers, headings, state.rivals.offset, strict=True):
        _draw_car(canvas, center + 1j * rival_heading * offset, rival_heading, RIVAL_COLOR)
    # The velocity vector, as half a second of travel. It deviates from the car's axis in a slide.
    velocity = heading * complex(car.forward_speed, car.lateral_speed)
    canvas.painter.line(canvas.to_pixels(position + np.array([0, velocity / 2])), "#c9ccd1", 2)
    color = BRAKING_COLOR if state.contact else AGENT_COLOR
    _draw_car(canvas, position, heading, color, is_braking=bool(state.pedal < BRAKING_PEDAL))

    lap_time = timing.time - timing.lap_start_time
    status = f"{KMH_PER_MPS * abs(velocity):.0f} km/h    lap {timing.laps + 1}    {lap_time:.1f} s"
    if len(rival_rows):
        status += f"    passed {state.overtakes}"
    canvas.painter.rectangle([0, 0, 800, 44], EDGE_COLOR)
    canvas.draw_text(12, 6, status)
    return np.array(canvas.image.reduce(2))


def draw_road(canvas: Canvas, line: Centerline) -> None:
    """Draw the visible part of the road, the start line and an arrow in the driving direction."""
    tangent, _ = compute_tangent_and_curvature(line)
    center = line[:, 0] + 1j * line[:, 1]
    right = center - 1j * tangent * line[:, 2]
    left = center + 1j * tangent * line[:, 3]
    visible_radius = np.hypot(*canvas.image.size) / 2 / canvas.scale + line[:, 2:].max()
    dashes = np.unique(np.flatnonzero(abs(center - canvas.center) < visible_radius) // _DASH_ROWS)
    rows = np.minimum(dashes[:, None] * _DASH_ROWS + np.arange(-1, _DASH_ROWS), len(line) - 1)
    # One polygon for each dash, because a drawing call takes longer than its pixels do.
    outlines = [canvas.to_pixels(points) for points in np.concatenate([left[rows], right[rows[:, ::-1]]], axis=1)]
    painter = canvas.painter
    for outline in outlines:
        painter.polygon(outline, ROAD_COLOR)
    for dash, outline in zip(dashes, outlines, strict=True):
        # Dashed edges make the speed visible when the camera follows the car.
        for edge in (outline[: _DASH_ROWS + 1], outline[_DASH_ROWS + 1 :]):
            painter.line(edge, EDGE_COLOR if dash % 2 else "#9aa0a8", 3)
    painter.line(canvas.to_pixels(np.array([left[0], right[0]])), EDGE_COLOR, 5)
    arrow = np.array([2 + 2j, 7, 2 - 2j])
    painter.polygon(canvas.to_pixels(center[0] + tangent[0] * arrow), "#737982")


def _draw_car(canvas: Canvas, position: complex, heading: complex, color: str, is_braking: bool = False) -> None:
    def draw_section(rear: float, front: float, fill: str) -> None:
        box = physics.LENGTH * np.array([rear, front, front, rear]) + 0.5j * physics.WIDTH * np.array([1, 1, -1, -1])
        canvas.painter.polygon(canvas.to_pixels(position + heading * box), fill)

    draw_section(-0.5, 0.5, color)
    draw_section(0.08, 0.25, TEXT_COLOR)
    if is_braking:
        draw_section(-0.62, -0.42, BRAKING_COLOR)
