"""Farmworld's state, and the lookup tables derived from its settings.

Every unit has a fixed slot: agents, then chickens, then towers. A cell is an index into the flattened map, which
is padded with fences so that no move or observation needs a bounds check.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from manyways.envs.farmworld import maps
from manyways.envs.farmworld.settings import FarmSettings
from manyways.numerics.array_types import AnyArray
from manyways.numerics.stored_keys import stored_keys

GROUND, AGENT, CHICKEN, TOWER, FENCE = range(5)
UP, DOWN, LEFT, RIGHT, MINE, ATTACK, WAIT = range(7)
_ACTION_NAMES = ("up", "down", "left", "right", "mine", "attack", "wait")
# Disables the bounds checks of an indexing operation, which cost more than the operation itself.
IN_BOUNDS: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@stored_keys("cell", "facing", "health", "wait", "niche")
class State(NamedTuple):
    cell: Int[Array, " units"]  # a destroyed unit keeps its last cell
    facing: Int[Array, " units"]  # UP, DOWN, LEFT or RIGHT
    health: Int[Array, " units"]  # 0 while the unit is off the map; a tower's includes that of its haystack
    cooldown: Int[Array, " units"]  # steps until respawn; decreases only while the resource is destroyed
    niche: Int[Array, " agents"]  # CHICKEN or TOWER once the niche rule has set it, 0 before


class FarmLayout:
    """The constants of one configuration, as NumPy tables indexed by slot or by cell."""

    def __init__(self, settings: FarmSettings) -> None:
        self.settings = settings
        agents = settings.agents
        chickens = settings.chickens
        towers = settings.towers
        counts = [agents.count, chickens.count, towers.count]
        self.num_agents = agents.count
        self.num_units = sum(counts)
        self.chicken_slots = slice(agents.count, agents.count + chickens.count)
        # Ground and fence have two extra slots, so that every cell has an occupant.
        self.ground_slot = self.num_units
        self.fence_slot = self.num_units + 1

        def expand_to_slots(*values: int) -> Int[np.ndarray, " units"]:
            return np.repeat(np.array(values, np.int32), counts)

        self.kind = expand_to_slots(AGENT, CHICKEN, TOWER)
        self.haystack_health = expand_to_slots(0, 0, towers.health)
        self.max_health = expand_to_slots(agents.health, chickens.health, towers.health) + self.haystack_health
        self.food = expand_to_slots(agents.food, chickens.food, towers.food)
        self.cooldown = expand_to_slots(0, chickens.cooldown, towers.cooldown)
        self.action_types = np.array([_ACTION_NAMES.index(name) for name in settings.actions], np.int32)

        rows = settings.map.splitlines() or [maps.GROUND * settings.columns] * settings.rows
        self.border = settings.radius
        symbols = np.pad(np.array([list(row) for row in rows]), self.border, constant_values=maps.FENCE)
        self.shape = symbols.shape
        self.strides = np.array([-self.shape[1], self.shape[1], -1, 1], np.int32)  # by facing
        self.terrain = np.where(symbols == maps.FENCE, self.fence_slot, self.ground_slot).ravel().astype(np.int32)
        # The cell that the map specifies for each unit, or -1 for one that is placed at random.
        self.fixed_cells = np.full(self.num_units, -1, np.int32)
        for kind, symbol in zip((AGENT, CHICKEN, TOWER), maps.UNIT_SYMBOLS.values(), strict=True):
            if symbol in settings.map:
                self.fixed_cells[self.kind == kind] = np.flatnonzero(symbols == symbol)

    def compute_appearance(
        self, health: Int[Array, " units"]
    ) -> tuple[Bool[Array, " units"], Int[Array, " units"], Int[np.ndarray, " units"]]:
        """Return whether each unit is a haystack, its visible health, and its maximum visible health."""
        is_haystack = (self.kind == TOWER) & (health <= self.haystack_health)
        return is_haystack, health - self.haystack_health * ~is_haystack, self.max_health - self.haystack_health

    def compute_occupants(self, cell: Int[Array, " units"], present: Bool[Array, " units"]) -> Int[Array, " cells"]:
        """Return the slot that occupies each cell."""
        return scatter_masked(self.terrain, cell, present, np.arange(self.num_units, dtype=np.int32))


def scatter_masked(
    table: Shaped[AnyArray, "rows ..."],
    index: Int[Array, " units"],
    mask: Bool[Array, " units"],
    values: Shaped[AnyArray, "units ..."],
) -> Shaped[Array, "rows ..."]:
    """Return `table` with `table[index[i]] = values[i]` wherever `mask[i]` is true."""
    masked_index = jnp.where(mask, index, len(table))
    return jnp.asarray(table).at[masked_index].set(values, mode="drop", wrap_negative_indices=False)


def gather(table: Shaped[AnyArray, "rows ..."], index: Int[Array, "..."]) -> Shaped[Array, "..."]:
    """Return `table[index]` without bounds checks. `index` must be in range."""
    return jnp.asarray(table).at[index].get(**IN_BOUNDS)
