"""The transition function of Farmworld.

By the rules, agents act sequentially in a random order. A loop over agents would be slow, so actions that cannot
interact are resolved in parallel. The result is exactly that of the loop.
"""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from manyways.core.env import Outcome
from manyways.envs.farmworld.placement import respawn_resources
from manyways.envs.farmworld.state import AGENT, ATTACK, CHICKEN, IN_BOUNDS, MINE, TOWER, FarmLayout, State, gather
from manyways.envs.scalar_types import BoolScalar

FEATURES = ("chickens_eaten", "towers_eaten", "chicken_hits", "tower_hits", "agent_hits", "blunders", "moved")
_NO_CLAIM = np.iinfo(np.int32).max  # later than every agent's turn
# The result of a mine or attack action. Values from _NO_EFFECT up mean that it reached a living target.
_NO_HIT, _PENDING, _NO_EFFECT, _BLUNDER, _DAMAGED, _DESTROYED = range(6)

_HitCarry: TypeAlias = tuple[Int[Array, " agents"], Int[Array, " units"]]  # hit results, health
_MoveCarry: TypeAlias = tuple[Bool[Array, " movers"], BoolScalar]  # who moves, whether to iterate again


def get_noise_size(layout: FarmLayout) -> int:
    """Count the uniform samples per step: one per unit (turn order or respawn cell), and one per moving chicken."""
    chickens = layout.settings.chickens
    return layout.num_units + (chickens.count if chickens.move_probability else 0)


def step(
    layout: FarmLayout, state: State, action: Int[Array, " agents"], noise: Float[Array, " noise"]
) -> tuple[State, Outcome]:
    settings = layout.settings
    num_agents = layout.num_agents
    alive = state.health[:num_agents] > 0
    action_type = jnp.asarray(layout.action_types).at[action].get(mode="clip")
    turn_order = _compute_turn_order(noise[:num_agents])
    cell = state.cell[:num_agents]
    facing = jnp.where(alive & (action_type < MINE), action_type, state.facing[:num_agents])
    target_cell = cell + gather(layout.strides, facing)
    target = gather(layout.compute_occupants(state.cell, state.health > 0), target_cell)

    state, events = _resolve_hits(layout, state, action_type, target, turn_order)

    is_moving = (state.health[:num_agents] > 0) & (action_type < MINE)
    moved = _resolve_moves(layout, is_moving, target_cell, target, turn_order, first_slot=0)
    facing = jnp.where(is_moving, action_type, state.facing[:num_agents])
    state = state._replace(
        cell=jnp.concatenate([jnp.where(moved, target_cell, cell), state.cell[num_agents:]]),
        facing=jnp.concatenate([facing, state.facing[num_agents:]]),
        health=jnp.maximum(state.health - settings.agents.hunger * (layout.kind == AGENT), 0),
    )
    if layout.num_units > num_agents:
        state = respawn_resources(layout, state, noise[num_agents : layout.num_units])
    if get_noise_size(layout) > layout.num_units:
        state = _move_chickens(layout, state, noise[layout.num_units :])

    features = jnp.stack([*events, moved], axis=-1).astype(jnp.float32)
    reward = jnp.float32(settings.reward) * alive
    terminated = alive & (state.health[:num_agents] == 0)
    return state, Outcome(reward, terminated, features)


def _compute_turn_order(noise: Float[Array, " agents"]) -> Int[Array, " agents"]:
    """Return distinct integers that sort like `noise`. The slot index in the low bits breaks ties."""
    slot_bits = noise.size.bit_length()
    return ((noise * 2.0 ** (30 - slot_bits)).astype(jnp.int32) << slot_bits) + jnp.arange(noise.size)


def _resolve_hits(
    layout: FarmLayout,
    state: State,
    action_type: Int[Array, " agents"],
    target: Int[Array, " agents"],
    turn_order: Int[Array, " agents"],
) -> tuple[State, list[Bool[Array, " agents"]]]:
    """Resolve mine and attack actions. Return the state and every feature in FEATURES except `moved`.

    Each round resolves the pending hits that are the earliest for both their attacker and their target.
    """
    settings = layout.settings
    num_agents = layout.num_agents
    is_attack = action_type == ATTACK
    has_target = (state.health[:num_agents] > 0) & (is_attack | (action_type == MINE)) & (target < layout.num_units)
    target = jnp.minimum(target, layout.num_units - 1)
    kind = gather(layout.kind, target)
    food = gather(layout.food, target)
    has_target &= is_attack | (kind != AGENT)
    violates_niche = settings.niche & (state.niche != 0) & (state.niche != kind) & (kind != AGENT)
    damage = jnp.where(kind == AGENT, settings.agents.damage, 1)

    def update_health(
        health: Int[Array, " units"], fed: Bool[Array, " agents"], losses: Int[Array, " units"] | int = 0
    ) -> Int[Array, " units"]:
        gains = jnp.pad(jnp.where(fed, food, 0), (0, layout.num_units - num_agents))
        return jnp.clip(health + gains - losses, 0, layout.max_health)

    def resolve_round(carry: _HitCarry) -> _HitCarry:
        results, health = carry
        claim = jnp.where(results == _PENDING, turn_order, _NO_CLAIM)
        earliest_claim = jnp.pad(claim, (0, layout.num_units - num_agents), constant_values=_NO_CLAIM)
        earliest_claim = earliest_claim.at[target].min(claim, **IN_BOUNDS)
        ready = (earliest_claim[:num_agents] == turn_order) & (gather(earliest_claim, target) == turn_order)

        target_health = gather(health, target)
        is_haystack = (kind == TOWER) & (target_health <= settings.towers.health)
        result = jnp.where(target_health <= damage, _DESTROYED, _DAMAGED)
        result = jnp.where(violates_niche & is_attack, _BLUNDER, result)
        result = jnp.where(is_haystack == is_attack, _NO_EFFECT, result)
        result = jnp.where((target_health > 0) & (health[:num_agents] > 0), result, _NO_HIT)

        dealt_damage = damage * (ready & (result >= _DAMAGED))
        losses = jnp.zeros_like(health).at[target].add(dealt_damage, **IN_BOUNDS)
        health = update_health(health, ready & (result == _DESTROYED), losses)
        return jnp.where(ready, result, results), health

    initial_carry = (jnp.where(has_target, jnp.int32(_PENDING), _NO_HIT), state.health)
    result, health = jax.lax.while_loop(lambda carry: jnp.any(carry[0] == _PENDING), resolve_round, initial_carry)

    ate = result == _DESTROYED
    landed = result != _NO_HIT
    if settings.share_food:
        shares_food = has_target & ~ate & (kind != AGENT) & (gather(health, target) == 0) & (health[:num_agents] > 0)
        health = update_health(health, shares_food)
        ate = ate | shares_food
    niche = state.niche
    if settings.niche:
        niche = jnp.where(is_attack & (result >= _DAMAGED) & (kind != AGENT), kind, niche)
    events = [ate & (kind == CHICKEN), ate & (kind == TOWER)]
    events += [landed & (kind == target_kind) for target_kind in (CHICKEN, TOWER, AGENT)]
    return state._replace(health=health, niche=niche), [*events, result == _BLUNDER]


def _resolve_moves(
    layout: FarmLayout,
    is_moving: Bool[Array, " movers"],
    target_cell: Int[Array, " movers"],
    occupant: Int[Array, " movers"],
    turn_order: Int[Array, " movers"],
    first_slot: int,
) -> Bool[Array, " movers"]:
    """Return which of the units in the consecutive slots from `first_slot` reach their `target_cell`."""
    count = is_moving.size
    leader = jnp.clip(occupant - first_slot, 0, count - 1)
    follows = (leader == occupant - first_slot) & (gather(turn_order, leader) < turn_order)
    # A cell goes to the earliest unit that targets it while it can be free: initially, or after its occupant's turn.
    claim = jnp.where(is_moving & ((occupant == layout.ground_slot) | follows), turn_order, _NO_CLAIM)
    earliest_claim = jnp.full(layout.terrain.size, _NO_CLAIM).at[target_cell].min(claim, **IN_BOUNDS)
    wins = gather(earliest_claim, target_cell) == turn_order

    def propagate_blocking(carry: _MoveCarry) -> _MoveCarry:
        # A unit that enters an occupied cell moves only if the occupant does.
        moves = carry[0] & (~follows | gather(carry[0], leader))
        return moves, jnp.any(moves & follows & ~gather(moves, leader))

    return jax.lax.while_loop(lambda carry: carry[1], propagate_blocking, propagate_blocking((wins, wins)))[0]


def _move_chickens(layout: FarmLayout, state: State, noise: Float[Array, " chickens"]) -> State:
    """Turn each chicken to a random direction and move it, with probability `move_probability`, in slot order."""
    slots = layout.chicken_slots
    probability = layout.settings.chickens.move_probability
    is_moving = (state.health[slots] > 0) & (noise < probability)
    direction = jnp.minimum(noise * 4 / probability, 3).astype(jnp.int32)
    facing = jnp.where(is_moving, direction, state.facing[slots])
    target_cell = state.cell[slots] + gather(layout.strides, facing)
    occupant = gather(layout.compute_occupants(state.cell, state.health > 0), target_cell)
    moved = _resolve_moves(layout, is_moving, target_cell, occupant, jnp.arange(noise.size), slots.start)
    return state._replace(
        cell=state.cell.at[slots].set(jnp.where(moved, target_cell, state.cell[slots])),
        facing=state.facing.at[slots].set(facing),
    )
