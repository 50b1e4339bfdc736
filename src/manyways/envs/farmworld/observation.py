"""Observations: the cells around each agent, unrotated, in row-major order."""

import jax.numpy as jnp
import numpy as np
from gymnasium.spaces import Box
from jaxtyping import Array, Float, Int, Shaped

from manyways.envs.farmworld import rendering
from manyways.envs.farmworld.rendering import TILE_SIZE
from manyways.envs.farmworld.settings import FarmSettings
from manyways.envs.farmworld.state import (
    AGENT,
    CHICKEN,
    FENCE,
    GROUND,
    TOWER,
    FarmLayout,
    State,
    gather,
    scatter_masked,
)

_CHANNEL_COUNTS = {"square": 6, "diamond": 3}


def make_observation_space(settings: FarmSettings) -> Box:
    if settings.observation == "rgb":
        side = (2 * settings.radius + 1) * TILE_SIZE
        return Box(0, 255, (side, side, 3), np.uint8)
    return Box(0.0, 1.0, (len(_get_window_offsets(settings)) * _CHANNEL_COUNTS[settings.observation],), np.float32)


def compute_observations(layout: FarmLayout, state: State) -> Shaped[Array, "agents ..."]:
    offsets = (_get_window_offsets(layout.settings) @ np.array([layout.shape[1], 1])).astype(np.int32)
    cells = state.cell[: layout.num_agents, None] + offsets[None, :]
    if layout.settings.observation == "rgb":
        side = 2 * layout.settings.radius + 1
        visible_slots = gather(layout.compute_occupants(state.cell, state.health > 0), cells)
        sprite_indices = rendering.compute_sprite_indices(layout, state, jnp)
        tiles = gather(sprite_indices, visible_slots).reshape(layout.num_agents, side, side)
        # Gathering pixel rows in image order avoids a transpose, which XLA performs byte by byte.
        pixel_rows = tiles[:, :, None, :] * TILE_SIZE + np.arange(TILE_SIZE, dtype=np.int32)[None, None, :, None]
        pixels = gather(rendering.build_sprites().reshape(-1, TILE_SIZE * 3), pixel_rows)
        return pixels.reshape(layout.num_agents, side * TILE_SIZE, side * TILE_SIZE, 3)
    return gather(_compute_cell_channels(layout, state), cells).reshape(layout.num_agents, -1)


def _get_window_offsets(settings: FarmSettings) -> Int[np.ndarray, "window 2"]:
    """Return the (row, column) offsets of the visible cells."""
    span = range(-settings.radius, settings.radius + 1)
    max_l1_distance = settings.radius if settings.observation == "diamond" else 2 * settings.radius
    return np.array([(row, column) for row in span for column in span if abs(row) + abs(column) <= max_l1_distance])


def _compute_cell_channels(layout: FarmLayout, state: State) -> Float[Array, "cells channels"]:
    """Return the observation channels of every cell of the map.

    Indexing units by slot would avoid this table, but XLA then recomputes their channels for every observer.
    """

    def encode_kind(kind: Int[np.ndarray, " count"]) -> Float[np.ndarray, "count channels"]:
        if layout.settings.observation == "square":
            return (kind[:, None] == np.array([[GROUND, AGENT, TOWER, CHICKEN]])).astype(np.float32)
        return (kind[:, None] / FENCE).astype(np.float32)

    is_haystack, visible_health, max_visible_health = layout.compute_appearance(state.health)
    # XLA divides through a reciprocal, which can round full health to slightly above 1.
    health = jnp.minimum(visible_health / max_visible_health, 1.0)
    facing = jnp.where(layout.kind == TOWER, ~is_haystack, state.facing / 3)
    units = jnp.concatenate([encode_kind(layout.kind), health[:, None], facing[:, None]], 1, jnp.float32)
    terrain_kind = np.where(layout.terrain == layout.ground_slot, GROUND, FENCE)
    terrain = np.pad(encode_kind(terrain_kind), ((0, 0), (0, 2)))
    return scatter_masked(terrain, state.cell, state.health > 0, units)
