"""A ring buffer of recent transitions, kept on the device, from which SAC samples n-step sequences."""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray, PyTree, Shaped

from manyways.core.errors import InputError
from manyways.core.transition import Transition
from manyways.numerics.stored_keys import stored_keys
from manyways.policy.network import Images

MAX_REPLAY_BYTES = 16 * 2**30
_MIN_ROLLOUTS = 2


@stored_keys("transitions", "num_rows_written")
class ReplayBuffer(NamedTuple):
    """`transitions` has leading axes [row, slot], and one row is one time step.

    Its `obs` and `next_obs` are tuples of segments, so that pixels stay uint8 next to float entries. An episode's
    `final_return` is stored only at its first step, which later steps find through `episode_step`.
    """

    transitions: PyTree
    num_rows_written: Int[Array, ""]  # including those since overwritten

    @classmethod
    def initialize(cls, rollout_shapes: Transition, capacity: int, images: Images = ()) -> Self:
        """Allocate about `capacity` transitions, rounded down to a multiple of the rollout's size."""
        num_steps, num_slots = rollout_shapes.valid.shape
        image_edges = [edge for start, shape in images for edge in (start, start + math.prod(shape))]
        # Segments alternate between other entries and images.
        segment_sizes = np.diff([0, *image_edges, rollout_shapes.obs.shape[-1]]).tolist()
        segments = tuple(
            jax.ShapeDtypeStruct((num_steps, num_slots, size), jnp.uint8 if index % 2 else rollout_shapes.obs.dtype)
            for index, size in enumerate(segment_sizes)
            if size
        )
        shapes = _to_stored_layout(rollout_shapes, segments, segments, final_return=rollout_shapes.earned)
        num_rollouts = max(capacity // (num_steps * num_slots), _MIN_ROLLOUTS)
        num_bytes = count_bytes(shapes) * num_rollouts
        if num_bytes > MAX_REPLAY_BYTES:
            raise InputError(
                f"The replay buffer would take {num_bytes / 2**30:.0f} GB, which exceeds the limit of "
                f"{MAX_REPLAY_BYTES // 2**30} GB. Lower sac.replay from {capacity:,}."
            )
        num_rows = num_steps * num_rollouts
        transitions = jax.tree.map(lambda field: jnp.zeros((num_rows, *field.shape[1:]), field.dtype), shapes)
        return cls(transitions, jnp.zeros((), jnp.int32))

    def add(self, rollout: Transition) -> "ReplayBuffer":
        num_rows = len(self.transitions.valid)
        num_steps, num_slots = rollout.valid.shape
        split_points = np.cumsum([segment.shape[-1] for segment in self.transitions.obs])[:-1]
        new_rows = _to_stored_layout(
            rollout,
            obs=tuple(jnp.split(rollout.obs, split_points, -1)),
            next_obs=tuple(jnp.split(rollout.next_obs, split_points, -1)),
            final_return=jnp.full_like(rollout.earned, jnp.nan),
        )

        def write(stored: Shaped[Array, "rows ..."], new: Shaped[Array, "time ..."]) -> Shaped[Array, "rows ..."]:
            start_row = self.num_rows_written % num_rows
            return jax.lax.dynamic_update_slice_in_dim(stored, new.astype(stored.dtype), start_row, 0)

        transitions = jax.tree.map(write, self.transitions, new_rows)
        num_rows_written = self.num_rows_written + num_steps
        episode_start = self.num_rows_written + jnp.arange(num_steps)[:, None] - rollout.episode_step
        start_is_stored = episode_start >= num_rows_written - num_rows
        # The index `num_rows` is out of bounds, so the scatter drops it.
        start_row = jnp.where(rollout.ended & start_is_stored, episode_start % num_rows, num_rows)
        slot = jnp.arange(num_slots)[None]
        final_return = transitions.final_return.at[start_row, slot].set(rollout.earned, mode="drop")
        return ReplayBuffer(transitions._replace(final_return=final_return), num_rows_written)

    def sample(self, key: PRNGKeyArray, count: int, length: int) -> Transition:
        """Return [length, count] consecutive transitions. Those after the first one's episode ends are not `valid`."""
        num_rows, num_slots = self.transitions.valid.shape
        oldest_time = jnp.maximum(self.num_rows_written - num_rows, 0)
        time_key, slot_key = jax.random.split(key)
        start_time = jax.random.randint(time_key, (1, count), oldest_time, self.num_rows_written - length + 1)
        time = start_time + jnp.arange(length)[:, None]
        slot = jax.random.randint(slot_key, (1, count), 0, num_slots)
        sequences = jax.tree.map(lambda field: field[time % num_rows, slot], self.transitions)
        episode_start = time - sequences.episode_step
        stored_return = self.transitions.final_return[episode_start % num_rows, slot]
        is_last = (sequences.ended | ~sequences.valid).astype(jnp.int32)
        return sequences._replace(
            obs=jnp.concatenate(sequences.obs, -1),
            next_obs=jnp.concatenate(sequences.next_obs, -1),
            final_return=jnp.where(episode_start >= oldest_time, stored_return, jnp.nan),
            valid=sequences.valid & (is_last.cumsum(0) == is_last),
        )


def count_bytes(shapes: PyTree) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _to_stored_layout(rollout: Transition, obs: PyTree, next_obs: PyTree, final_return: PyTree) -> PyTree:
    # Only `valid` transitions are trained on, so `policy_index` and `alive` add no information.
    return rollout._replace(obs=obs, next_obs=next_obs, final_return=final_return, policy_index=None, alive=None)
