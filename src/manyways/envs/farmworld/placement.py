"""Samples free cells uniformly, for initial states and for respawning resources."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from manyways.envs.farmworld.state import AGENT, CHICKEN, UP, FarmLayout, State, gather
from manyways.envs.scalar_types import FloatScalar, IntScalar
from manyways.numerics.array_types import AnyArray

_LOW_BIT_MASKS = np.array([(2 << bit) - 1 for bit in range(32)], np.uint32)


class FreeCells(NamedTuple):
    """A bit set with cumulative counts, which finds the k-th free cell without sorting or scanning the map."""

    words: UInt32[Array, " words"]  # bit i of word w represents cell 32 w + i
    cumulative_counts: Int[Array, " words"]  # number of free cells in this word and all earlier ones


# The next slot to respawn, the free cells, and each unit's cell.
_RespawnCarry: TypeAlias = tuple[IntScalar, FreeCells, Int[Array, " units"]]


def find_free_cells(layout: FarmLayout, cell: Int[Array, " units"], present: Bool[AnyArray, " units"]) -> FreeCells:
    is_open = np.pad(layout.terrain == layout.ground_slot, (0, -layout.terrain.size % 32))
    words = jnp.asarray(np.packbits(is_open, bitorder="little").view("<u4"))
    bits = jnp.asarray(present, jnp.uint32) << (cell & 31).astype(jnp.uint32)
    words = words.at[cell >> 5].subtract(bits, mode="drop")
    return FreeCells(words, jnp.cumsum(_count_bits(words)))


def pop_free_cell(free: FreeCells, uniform: FloatScalar) -> tuple[FreeCells, IntScalar]:
    """Remove the free cell at quantile `uniform` in row-major order. Return the remaining set and that cell."""
    total = free.cumulative_counts[-1]
    rank = jnp.minimum((uniform * total).astype(jnp.int32), total - 1)
    index = jnp.sum(free.cumulative_counts <= rank)
    word = gather(free.words, index)
    rank -= gather(free.cumulative_counts, index) - _count_bits(word)
    bit = jnp.sum(_count_bits(word & _LOW_BIT_MASKS) <= rank, dtype=jnp.uint32)
    indices = jnp.arange(free.words.size)
    words = jnp.where(indices == index, word ^ (jnp.uint32(1) << bit), free.words)
    return FreeCells(words, free.cumulative_counts - (indices >= index)), 32 * index + bit.astype(jnp.int32)


def sample_initial_state(layout: FarmLayout, key: PRNGKeyArray) -> State:
    """Put the units that the map specifies on their cells, and the others on random free cells."""
    cell_noise, facing_noise = jax.random.uniform(key, (2, layout.num_units))
    cell = jnp.asarray(layout.fixed_cells)
    random_slots = np.flatnonzero(layout.fixed_cells < 0)
    if random_slots.size:
        free = find_free_cells(layout, cell, layout.fixed_cells >= 0)
        _, sampled_cell = jax.lax.scan(pop_free_cell, free, cell_noise[random_slots])
        cell = cell.at[random_slots].set(sampled_cell)
    return State(
        cell=cell,
        facing=jnp.where(layout.kind == CHICKEN, (4 * facing_noise).astype(jnp.int32), UP),
        health=jnp.asarray(layout.max_health),
        cooldown=jnp.asarray(layout.cooldown),
        niche=jnp.zeros(layout.num_agents, jnp.int32),
    )


def respawn_resources(layout: FarmLayout, state: State, noise: Float[Array, " resources"]) -> State:
    """Decrement the cooldowns of destroyed resources, and respawn those at 0 in slot order."""
    destroyed = (state.health == 0) & (layout.kind != AGENT)
    due = destroyed & (state.cooldown == 0)
    slots = jnp.arange(layout.num_units)

    def find_next_due_slot(previous_slot: IntScalar | int) -> IntScalar:
        return jnp.min(jnp.where(due & (slots > previous_slot), slots, layout.num_units))

    def respawn_next(carry: _RespawnCarry) -> _RespawnCarry:
        slot, free, cell = carry
        free, sampled_cell = pop_free_cell(free, noise.at[slot - layout.num_agents].get(mode="clip"))
        return find_next_due_slot(slot), free, jnp.where(slots == slot, sampled_cell, cell)

    initial_carry = (find_next_due_slot(-1), find_free_cells(layout, state.cell, state.health > 0), state.cell)
    *_, cell = jax.lax.while_loop(lambda carry: carry[0] < layout.num_units, respawn_next, initial_carry)
    return state._replace(
        cell=cell,
        health=jnp.where(due, layout.max_health, state.health),
        cooldown=jnp.where(destroyed & ~due, state.cooldown - 1, layout.cooldown),
    )


def _count_bits(words: UInt32[Array, "*shape"]) -> Int[Array, "*shape"]:
    return jax.lax.population_count(words).astype(jnp.int32)
