"""One image with the final position of a game for each member."""

import math
from collections.abc import Mapping

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from manyways.core.palette import get_series_color
from manyways.reports.video import Frame

_MAX_COLUMNS = 3
_TILE_PIXELS = 300
_LABEL_PIXELS = 40
_FONT_PIXELS = 28
_GAP_PIXELS = 12


def tile_final_positions(frames: Mapping[str, Frame]) -> Frame:
    """Arrange `frames` in a grid, each under a bar with its label in its member's color."""
    tiles = [Image.fromarray(np.ascontiguousarray(frame[..., :3], np.uint8)) for frame in frames.values()]
    tiles = [ImageOps.contain(tile, (_TILE_PIXELS, _TILE_PIXELS)) for tile in tiles]
    column_count = min(len(tiles), _MAX_COLUMNS)
    row_count = math.ceil(len(tiles) / column_count)
    cell_width = max(tile.width for tile in tiles) + _GAP_PIXELS
    cell_height = max(tile.height for tile in tiles) + _LABEL_PIXELS + _GAP_PIXELS
    image = Image.new("RGB", (column_count * cell_width + _GAP_PIXELS, row_count * cell_height + _GAP_PIXELS), "white")
    canvas = ImageDraw.Draw(image)
    font = ImageFont.load_default(_FONT_PIXELS)
    for index, (label, tile) in enumerate(zip(frames, tiles, strict=True)):
        left = _GAP_PIXELS + index % column_count * cell_width
        top = _GAP_PIXELS + index // column_count * cell_height
        canvas.rectangle((left, top, left + tile.width - 1, top + _LABEL_PIXELS), get_series_color(index))
        canvas.text((left + tile.width / 2, top + _LABEL_PIXELS / 2), label, "black", font, anchor="mm")
        image.paste(tile, (left, top + _LABEL_PIXELS))
    return np.asarray(image)
