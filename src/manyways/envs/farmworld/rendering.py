"""Sprites, shared by the RGB observation and the rendered frame of the full map."""

import functools
from types import ModuleType

import numpy as np
from jaxtyping import Array, Int, UInt8

from manyways.envs.farmworld.state import AGENT, CHICKEN, DOWN, LEFT, RIGHT, TOWER, UP, FarmLayout, State

TILE_SIZE = 8
_HEALTH_LEVELS = 7  # the health bar's length in pixels
_FRAME_SIDE = 512
_MAX_ZOOM = 8

_PALETTE = {
    ".": (134, 188, 102),  # grass
    ",": (126, 180, 96),
    "b": (58, 104, 200),  # an agent's body
    "d": (38, 68, 140),
    "w": (250, 248, 240),
    "c": (222, 214, 196),
    "k": (30, 30, 40),
    "r": (214, 62, 54),
    "o": (244, 160, 40),
    "s": (176, 178, 188),  # stone
    "g": (116, 118, 132),
    "y": (240, 208, 88),  # hay
    "h": (204, 160, 52),
    "f": (150, 104, 62),  # wood
    "e": (110, 74, 44),
    "+": (30, 110, 60),  # health left
    "-": (236, 110, 96),  # health lost
}
# Units are seen from above, facing up, and leave the bottom row to the health bar.
_SPRITE_SHEET = """
    .wkbkw.  ...o...  s.s.s.s  .......  ........  .fe..fe.
    .wwbww.  ..kwk..  sssssss  ...y...  .,......  .fe..fe.
    dbbbbbd  ..wrw..  .sgsgs.  ..yyh..  ......,.  ffffffff
    dbbbbbd  .wwwww.  .sssss.  .yhyyy.  ........  .fe..fe.
    .bbbbb.  cwwwwwc  .gsssg.  .yyyhy.  ...,....  .fe..fe.
    .bbbbb.  .cwwwc.  .ssess.  yhyyyyh  ........  ffffffff
    .dd.dd.  ..c.c..  .gsesg.  hhhhhhh  ,....,..  .fe..fe.
    +++++++  +++++++  +++++++  +++++++  ........  .ee..ee.
"""
_QUARTER_TURNS = {UP: 0, DOWN: 2, LEFT: 1, RIGHT: 3}
# An agent's color shows its niche in rendered frames, but never in observations.
_NICHE_COLORS = {CHICKEN: ((226, 110, 48), (160, 70, 28)), TOWER: ((142, 78, 190), (94, 48, 132))}


@functools.cache
def build_sprites() -> UInt8[np.ndarray, "sprites tile tile 3"]:
    """Return the sprites ordered by unit type, facing and health level, followed by ground and fence."""
    columns = zip(*(line.split() for line in _SPRITE_SHEET.strip().splitlines()), strict=True)
    *unit_patterns, ground, fence = (np.array([list(row) for row in rows]) for rows in columns)
    tiles = []
    for pattern in unit_patterns:
        for facing in range(4):
            for level in range(1, _HEALTH_LEVELS + 1):
                tile = np.full((TILE_SIZE, TILE_SIZE), ".")
                tile[:, :-1] = pattern
                tile[:-1, :-1] = np.rot90(pattern[:-1], _QUARTER_TURNS[facing])
                tile[-1, level:-1] = "-"
                tiles.append(tile)
    tiles += [ground, fence]
    return np.array([[[_PALETTE[pixel] for pixel in row] for row in tile] for tile in tiles], np.uint8)


def compute_sprite_indices(layout: FarmLayout, state: State, xp: ModuleType) -> Int[Array, " slots"]:
    """Return the sprite index of every slot, with ground and fence last. `xp` is NumPy or `jax.numpy`."""
    is_haystack, visible_health, max_visible_health = layout.compute_appearance(state.health)
    pattern = layout.kind - AGENT + is_haystack
    # The bar is full only at maximum health, and at least one pixel long for every living unit.
    level = visible_health * (_HEALTH_LEVELS - 1) // max_visible_health
    index = (4 * pattern + state.facing) * _HEALTH_LEVELS + level
    return xp.concatenate([index, len(build_sprites()) - np.array([2, 1], np.int32)])


def render_frame(layout: FarmLayout, state: State) -> UInt8[np.ndarray, "height width 3"]:
    """Render the full map with a border of fences one cell wide."""
    occupants = layout.terrain.copy()
    present = np.flatnonzero(state.health > 0)
    occupants[state.cell[present]] = present
    tiles = build_sprites()[compute_sprite_indices(layout, state, np)[occupants]]
    for agent in present[present < layout.num_agents]:
        tile = tiles[state.cell[agent]]
        for default_key, niche_color in zip("bd", _NICHE_COLORS.get(int(state.niche[agent]), ()), strict=False):
            tile[(tile == _PALETTE[default_key]).all(axis=-1)] = niche_color
    rows, columns = layout.shape
    crop = layout.border - 1
    tiles = tiles.reshape(rows, columns, TILE_SIZE, TILE_SIZE, 3)[crop : rows - crop, crop : columns - crop]
    frame = tiles.swapaxes(1, 2).reshape(len(tiles) * TILE_SIZE, -1, 3)
    zoom = int(np.clip(_FRAME_SIDE // max(frame.shape), 1, _MAX_ZOOM))
    return frame.repeat(zoom, axis=0).repeat(zoom, axis=1)
