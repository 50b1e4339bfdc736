"""Shuffled minibatches of a rollout's valid transitions, without the sort that a permutation costs in XLA."""

import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, PRNGKeyArray

MAX_SEQUENCE_LENGTH = 128  # the number of steps that a recurrent policy's gradients flow through

Carry = TypeVar("Carry")
MinibatchStep = Callable[[Carry, Int[Array, " minibatch"], Bool[Array, " minibatch"], PRNGKeyArray], Carry]


class ValidIndices(NamedTuple):
    indices: Int[Array, " batch"]  # of the valid transitions, then zeros as padding
    num_valid: Int[Array, ""]


def find_valid_indices(valid: Bool[Array, " batch"]) -> ValidIndices:
    indices = jnp.arange(len(valid))
    destinations = jnp.where(valid, valid.cumsum() - 1, len(valid))
    return ValidIndices(jnp.zeros_like(indices).at[destinations].set(indices, mode="drop"), valid.sum())


def fold_minibatches(
    step: MinibatchStep[Carry],
    carry: Carry,
    valid_indices: ValidIndices,
    key: PRNGKeyArray,
    num_epochs: int,
    max_minibatches: int,
) -> Carry:
    """Fold `step(carry, indices, valid, key)` over `num_epochs` passes through the valid transitions.

    The transitions are divided into groups of neighbors. Each minibatch takes one transition from each group, and
    each group is rotated by a random offset in each epoch. The minibatch size is fixed, so an epoch has fewer than
    `max_minibatches` minibatches when agents are absent.
    """
    indices, num_valid = valid_indices
    minibatch_size = -(-len(indices) // max_minibatches)
    num_minibatches = jnp.maximum(-(-num_valid // minibatch_size), 1)
    rotation_key, step_key = jax.random.split(key)
    rotations = (jax.random.uniform(rotation_key, (num_epochs, minibatch_size)) * num_minibatches).astype(jnp.int32)
    step_keys = jax.random.split(step_key, num_epochs * max_minibatches)

    def run_step(step_index: Int[Array, ""], carry: Carry) -> Carry:
        offset = rotations[step_index // num_minibatches] + step_index % num_minibatches
        wrapped_offset = jnp.where(offset < num_minibatches, offset, offset - num_minibatches)
        position = jnp.arange(minibatch_size) * num_minibatches + wrapped_offset
        valid = position < num_valid
        return step(carry, indices[jnp.where(valid, position, 0)], valid, step_keys[step_index])

    return jax.lax.fori_loop(0, num_epochs * num_minibatches, run_step, carry)


class Sequences(NamedTuple):
    """A rollout cut into sequences of consecutive steps of one slot, as indices into the flattened rollout."""

    indices: Int[Array, "time sequences"]
    valid: Bool[Array, "time sequences"]

    @classmethod
    def split_rollout(cls, valid: Bool[Array, "rollout slots"], max_minibatches: int) -> "Sequences":
        """Cut the longest sequences that give each of `max_minibatches` one, up to `MAX_SEQUENCE_LENGTH` steps."""
        num_steps, num_slots = valid.shape
        cuts_per_slot = max(math.ceil(max_minibatches / num_slots), math.ceil(num_steps / MAX_SEQUENCE_LENGTH))
        length = math.ceil(num_steps / cuts_per_slot)
        time = np.arange(length)[:, None, None] + np.arange(0, num_steps, length)[None, None, :]
        indices = (time * num_slots + np.arange(num_slots)[None, :, None]).reshape(length, -1)
        is_valid = valid.ravel().at[indices].get(mode="fill", fill_value=False)
        # A dead agent's observation may be NaN, which a mask would not keep out of the gradients.
        return cls(jnp.where(is_valid, indices, valid.argmax()), is_valid)

    def take(self, indices: Int[Array, " minibatch"], valid: Bool[Array, " minibatch"]) -> "Sequences":
        return Sequences(self.indices[:, indices], self.valid[:, indices] & valid[None])
