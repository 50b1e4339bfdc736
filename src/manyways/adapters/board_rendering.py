"""Renders a board from an observation, for games that produce no RGB frames themselves."""

import numpy as np
from jaxtyping import Float, Shaped, UInt8

_BOARD_PIXELS = 420  # the longer side
_BACKGROUND = (232, 226, 210)
_GRID = (150, 140, 120)
_PIECE_COLORS = ((30, 90, 200), (230, 120, 20))  # the observer's, then the opponent's
_PIECE_RADIUS = 0.4  # in cells
# The opponent's pieces are rings, so that the sides differ without color too.
_HOLE_RADII = (0.0, 0.18)
_MIN_BOARD_SIZE = 2


def is_two_plane_board(shape: tuple[int, ...]) -> bool:
    """Whether an observation of `shape` is a grid with one plane for the observer's pieces and one for the others."""
    return len(shape) == 3 and shape[-1] == len(_PIECE_COLORS) and min(shape[:2]) >= _MIN_BOARD_SIZE


def render_board(planes: Shaped[np.ndarray, "rows columns planes"]) -> UInt8[np.ndarray, "height width 3"]:
    """Render the first two planes as pieces on a grid."""
    rows, columns, _ = planes.shape
    cell_pixels = max(_BOARD_PIXELS // max(rows, columns), 4)
    image = np.tile(np.array(_BACKGROUND, np.float32), (rows * cell_pixels, columns * cell_pixels, 1))
    for start in (0, cell_pixels - 1):
        image[start::cell_pixels] = _GRID
        image[:, start::cell_pixels] = _GRID
    for plane_index, (color, hole_radius) in enumerate(zip(_PIECE_COLORS, _HOLE_RADII, strict=True)):
        piece = _render_disc(cell_pixels, _PIECE_RADIUS) - _render_disc(cell_pixels, hole_radius)
        opacity = np.kron(planes[..., plane_index] > 0, piece)[..., None]
        image = image + opacity * (np.array(color, np.float32) - image)
    return image.round().astype(np.uint8)


def _render_disc(cell_pixels: int, radius: float) -> Float[np.ndarray, "pixels pixels"]:
    """Return the antialiased opacity of a disc in one cell."""
    offsets = np.arange(cell_pixels) - (cell_pixels - 1) / 2
    return np.clip(radius * cell_pixels - np.hypot(offsets[:, None], offsets[None]), 0, 1)
