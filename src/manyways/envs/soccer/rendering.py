"""Renders the pitch: A in red attacks to the right, B in blue to the left."""

import numpy as np
from jaxtyping import UInt8
from PIL import Image, ImageDraw

from manyways.envs.soccer.rules import GOAL_ROWS, NUM_COLUMNS, NUM_ROWS, A, B, State

_CELL_PIXELS = 56
_OVERSAMPLE = 2  # Pillow's shapes have no anti-aliasing of their own
_BORDER_CELLS = 0.25
_GRASS_COLORS = ("#5aa85c", "#52a055")
_PLAYER_COLORS = ("#d9483b", "#3a68c8")
_GOAL_COLORS = ("#e9b3ac", "#b1c3ea")


def render_frame(state: State) -> UInt8[np.ndarray, "height width 3"]:
    scale = _CELL_PIXELS * _OVERSAMPLE
    size = (round((NUM_COLUMNS + 2 + 2 * _BORDER_CELLS) * scale), round((NUM_ROWS + 2 * _BORDER_CELLS) * scale))
    image = Image.new("RGB", size, "#2f6b3c")
    painter = ImageDraw.Draw(image)
    line_width = scale // 28

    def get_rectangle_bounds(x: float, y: float, width: float, height: float) -> list[float]:
        left = (x + 1 + _BORDER_CELLS) * scale
        top = (y + _BORDER_CELLS) * scale
        return [left, top, left + width * scale, top + height * scale]

    def get_circle_bounds(x: float, y: float, radius: float) -> list[float]:
        return get_rectangle_bounds(x - radius, y - radius, 2 * radius, 2 * radius)

    for x in range(NUM_COLUMNS):
        for y in range(NUM_ROWS):
            painter.rectangle(get_rectangle_bounds(x, y, 1, 1), fill=_GRASS_COLORS[(x + y) % 2])
    for defender, x in ((A, -1), (B, NUM_COLUMNS)):
        painter.rectangle(
            get_rectangle_bounds(x, GOAL_ROWS[0], 1, len(GOAL_ROWS)), _GOAL_COLORS[defender], "white", line_width
        )
    painter.rectangle(get_rectangle_bounds(0, 0, NUM_COLUMNS, NUM_ROWS), outline="white", width=line_width)
    painter.line(get_rectangle_bounds(NUM_COLUMNS / 2, 0, 0, NUM_ROWS), fill="white", width=line_width)
    painter.ellipse(get_circle_bounds(NUM_COLUMNS / 2, NUM_ROWS / 2, 0.7), outline="white", width=line_width)
    for player, direction in ((A, 1), (B, -1)):
        center = (float(state.x[player]) + 0.5, float(state.y[player]) + 0.5)
        painter.ellipse(get_circle_bounds(*center, 0.33), _PLAYER_COLORS[player], "white", line_width)
        if state.ball == player:
            painter.ellipse(
                get_circle_bounds(center[0] + 0.3 * direction, center[1] + 0.2, 0.16), "white", "#22222c", line_width
            )
    return np.array(image.reduce(_OVERSAMPLE))
