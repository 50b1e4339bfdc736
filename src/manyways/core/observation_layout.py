"""Flattening of observations."""

from collections.abc import Collection, Sequence
from functools import cached_property
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Shaped

from manyways.core.env import ArrayTree
from manyways.core.observation_keys import check_removable_keys, remove_keys
from manyways.core.observation_validation import IsFinal, get_leaf, to_numeric_array, validate_leaf
from manyways.core.space_layout import KeyPath, Layout, get_option_counts, is_image_space, iterate_leaf_spaces, one_hot
from manyways.numerics.array_types import AnyArray

MASK_KEY = "action_mask"


class _Segment(NamedTuple):
    """The columns of the flat observation that hold one leaf space."""

    keys: KeyPath
    start: int
    size: int
    space: Any


class ObsLayout(Layout):
    """Observations in Gymnasium's flattening: discrete parts one-hot, the rest row-major."""

    @cached_property
    def size(self) -> int:
        return spaces.flatdim(self.space)

    @cached_property
    def dtype(self) -> type:
        return np.uint8 if all(is_image_space(part) for _, part in self.parts) else np.float32

    @cached_property
    def images(self) -> tuple[tuple[int, tuple[int, ...]], ...]:
        """The offset and shape of each image."""
        return tuple((start, space.shape) for _, start, _, space in self._segments if is_image_space(space))

    @cached_property
    def names(self) -> list[str]:
        """The name of each column."""
        return [f"{path or 'obs'}[{index}]" for path, size in self.part_sizes for index in range(size)]

    @cached_property
    def is_pixel(self) -> Bool[np.ndarray, " obs"]:
        is_image = [is_image_space(segment.space) for segment in self._segments]
        return np.repeat(is_image, [segment.size for segment in self._segments])

    @cached_property
    def in_unit_range(self) -> Bool[np.ndarray, " obs"]:
        """True for the columns whose bounds are [0, 1]."""
        boxes: list[Any] = [spaces.flatten_space(part) for _, part in self.parts]
        return np.concatenate([(box.low == 0) & (box.high == 1) for box in boxes])

    @cached_property
    def contains_mask(self) -> bool:
        return isinstance(self.space, spaces.Dict) and MASK_KEY in self.space.spaces

    def remove_critic_only_keys(self, keys: Collection[str]) -> "ObsLayout":
        """Return the layout that the actor observes. Raise InputError if `keys` are not some of this layout's."""
        check_removable_keys(self.space, keys, "critic_only_keys")
        actor_space = remove_keys(self.space, keys)
        assert actor_space is not None
        return ObsLayout.from_space(actor_space, "observation")

    def find_missing_parts(self, subset: "ObsLayout") -> list[tuple[int, int, Any]]:
        """Return the first column, the end column and the space of each leaf that `subset` does not have."""
        present = {segment.keys for segment in subset._segments}
        return [(start, start + size, space) for keys, start, size, space in self._segments if keys not in present]

    def flatten(self, obs: ArrayTree, is_final: bool = False) -> Shaped[np.ndarray, " obs"]:
        """Validate and flatten one observation."""
        return self.flatten_sequence([obs], is_final)[0]

    def flatten_sequence(
        self, observations: Sequence[ArrayTree], is_final: IsFinal = False
    ) -> Shaped[np.ndarray, "batch obs"]:
        """Validate, flatten and stack separate observations.

        A final observation may be outside its space. Such a discrete value gives zeros, and such a pixel is clipped.
        """
        if self._plain_box_shape is not None:  # the common case, for which the general path would slow each reset
            array = to_numeric_array(observations)
            if array is not None and array.shape[1:] == self._plain_box_shape:
                return array.astype(np.float32).reshape(len(array), self.size)
        leaves = [
            [get_leaf(obs, segment.keys) for obs in observations] if segment.keys else observations
            for segment in self._segments
        ]
        return self._validate_and_concatenate(leaves, is_final)

    def flatten_host_batch(self, obs: ArrayTree, is_final: IsFinal = False) -> Shaped[np.ndarray, "batch obs"]:
        """Like `flatten_sequence`, for an observation whose arrays have a leading batch axis."""
        return self._validate_and_concatenate([get_leaf(obs, segment.keys) for segment in self._segments], is_final)

    def flatten_batch(self, obs: ArrayTree, xp: ModuleType) -> Shaped[AnyArray, "batch obs"]:
        """Flatten arrays with a leading batch axis, without validation. `xp` is `numpy` or `jax.numpy`."""
        leaves = [get_leaf(obs, segment.keys) for segment in self._segments]
        return self._concatenate([xp.reshape(leaf, (len(leaf), -1)) for leaf in leaves], xp)

    def _validate_and_concatenate(self, leaves: Sequence[Any], is_final: IsFinal) -> Shaped[np.ndarray, "batch obs"]:
        blocks = [
            validate_leaf(values, segment.keys, segment.space, is_final)
            for values, segment in zip(leaves, self._segments, strict=True)
        ]
        return np.asarray(self._concatenate(blocks, np))

    def _concatenate(self, blocks: Sequence[AnyArray], xp: ModuleType) -> Shaped[AnyArray, "batch obs"]:
        encoded_blocks: list[AnyArray] = []
        for block, segment in zip(blocks, self._segments, strict=True):
            space = segment.space
            if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
                block = one_hot(block - np.reshape(space.start, (1, -1)), get_option_counts(space))
            encoded_blocks.append(block.astype(self.dtype))
        return encoded_blocks[0] if len(blocks) == 1 else xp.concatenate(encoded_blocks, -1)

    @cached_property
    def _plain_box_shape(self) -> tuple[int, ...] | None:
        return self.space.shape if isinstance(self.space, spaces.Box) and not self.images else None

    @cached_property
    def _segments(self) -> list[_Segment]:
        # Cached because traversing the space can take longer than an environment step.
        segments = []
        start = 0
        for keys, space in iterate_leaf_spaces(self.space):
            size = spaces.flatdim(space)
            segments.append(_Segment(keys, start, size, space))
            start += size
        return segments
