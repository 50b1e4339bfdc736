"""Renders the field, with north up."""

from functools import cache

import numpy as np
from jaxtyping import Float, UInt8
from PIL import Image, ImageDraw

from manyways.envs.point import field

PIXELS_PER_UNIT = 400  # before the 2x downsampling that anti-aliases the edges


def render_frame(
    position: Float[np.ndarray, "2"], velocity: Float[np.ndarray, "2"], wind: float
) -> UInt8[np.ndarray, "height width 3"]:
    image = _render_background().copy()
    painter = ImageDraw.Draw(image)
    if wind:
        tip = 0.55 + 0.4 * wind
        arrowhead_length = 0.04 * np.sign(wind)
        painter.line([_to_pixel(-0.9, 0.55 - 0.4 * wind), _to_pixel(-0.9, tip)], "#5b9bd5", 6)
        painter.polygon(
            [_to_pixel(-0.9, tip + arrowhead_length), _to_pixel(-0.93, tip), _to_pixel(-0.87, tip)], "#5b9bd5"
        )
    painter.line([_to_pixel(*position), _to_pixel(*(position - 0.12 * velocity))], "#f0a58c", 8)
    painter.circle(_to_pixel(*position), 11, "#d9481c")
    return np.array(image.reduce(2))


@cache
def _render_background() -> Image.Image:
    width, height = (2 * round(side * PIXELS_PER_UNIT / 2) for side in (field.HIGH - field.LOW).tolist())
    image = Image.new("RGB", (width, height), "#f4f1e8")
    painter = ImageDraw.Draw(image)
    painter.rectangle(
        [
            _to_pixel(-field.OBSTACLE_HALF_LENGTH, field.HIGH[1]),
            _to_pixel(field.OBSTACLE_HALF_LENGTH, field.OBSTACLE_Y[-1]),
        ],
        "#b08d62",
    )
    radius = field.OBSTACLE_RADIUS
    end = field.OBSTACLE_HALF_LENGTH + radius
    for y in field.OBSTACLE_Y:
        painter.rounded_rectangle(
            [_to_pixel(-end, y + radius), _to_pixel(end, y - radius)], radius * PIXELS_PER_UNIT, "#49525e"
        )
    x, y = field.GOAL
    half_side = field.GOAL_HALF_SIDE
    painter.rectangle([_to_pixel(x - half_side, y + half_side), _to_pixel(x + half_side, y - half_side)], "#6cbf84")
    painter.circle(_to_pixel(*field.START), 20, outline="#9aa0a8", width=4)
    return image


def _to_pixel(x: float, y: float) -> tuple[float, float]:
    return float(x - field.LOW[0]) * PIXELS_PER_UNIT, float(field.HIGH[1] - y) * PIXELS_PER_UNIT
