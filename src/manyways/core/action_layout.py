"""Decoding of the policy's raw actions, and flattening of action masks."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Float, Int, Shaped

from manyways.core.env import ArrayTree
from manyways.core.errors import InputError
from manyways.core.mask_flattening import flatten_mask
from manyways.core.space_layout import Layout, get_option_counts
from manyways.numerics.array_types import AnyArray

Decoder: TypeAlias = Callable[[Float[AnyArray, "*batch action"]], ArrayTree]


class ActionLayout(Layout):
    """A raw action holds one index for each discrete choice, followed by the continuous values.

    A bounded value is in [-1, 1] whatever its bounds. `decode` rescales it to the environment's units and clips it.
    """

    @cached_property
    def choices(self) -> tuple[int, ...]:
        """The number of options of each discrete choice."""
        return tuple(count for _, part in self.parts for count in get_option_counts(part))

    @cached_property
    def continuous(self) -> int:
        """The number of continuous values."""
        return sum(math.prod(part.shape) for _, part in self.parts if isinstance(part, spaces.Box))

    @cached_property
    def size(self) -> int:
        return len(self.choices) + self.continuous

    @cached_property
    def bounded(self) -> bool:
        return all(part.is_bounded() for _, part in self.parts if isinstance(part, spaces.Box))

    @cached_property
    def decode(self) -> Decoder:
        """Convert raw actions to elements of the space, keeping the leading axes and the array library."""
        next_column = {"discrete": 0, "continuous": len(self.choices)}

        def build_decoder(space: Any) -> Decoder:
            if isinstance(space, spaces.Dict):
                decoders_by_key = {key: build_decoder(child) for key, child in space.items()}
                return lambda raw: {key: decoder(raw) for key, decoder in decoders_by_key.items()}
            if isinstance(space, spaces.Tuple):
                decoders = [build_decoder(child) for child in space]
                return lambda raw: tuple(decoder(raw) for decoder in decoders)
            kind = "continuous" if isinstance(space, spaces.Box) else "discrete"
            columns = slice(next_column[kind], next_column[kind] + math.prod(space.shape))
            next_column[kind] = columns.stop
            if isinstance(space, spaces.Box):
                return _build_box_decoder(space, columns)
            return _build_discrete_decoder(space, columns)

        return build_decoder(self.space)

    @cached_property
    def _choice_offsets(self) -> Int[np.ndarray, " choices"]:
        return np.cumsum((0, *self.choices[:-1]))

    def flatten_mask(self, mask: ArrayTree) -> Bool[np.ndarray, " options"]:
        """Return one flag for each option of each choice. `mask` may be nested, as for `space.sample`."""
        flat = flatten_mask(self.space, mask, sum(self.choices))
        if not np.logical_or.reduceat(flat, self._choice_offsets).all():
            raise InputError("The action mask leaves no legal action. Allow at least one, such as a no-op.")
        return flat


def _build_box_decoder(space: spaces.Box, columns: slice) -> Decoder:
    low = space.low.reshape(1, -1)
    high = space.high.reshape(1, -1)
    is_bounded = np.isfinite(low) & np.isfinite(high)
    # Halved first, because high - low can overflow.
    half_low = np.where(is_bounded, low, -1.0) / 2
    half_high = np.where(is_bounded, high, 1.0) / 2
    center = half_low + half_high
    half_range = half_high - half_low

    def decode(raw: Float[AnyArray, "*batch action"]) -> Shaped[AnyArray, "..."]:
        dtype = _get_supported_dtype(space, raw)
        value = center + half_range * raw.reshape(-1, raw.shape[-1])[:, columns]
        if dtype.kind != "f":
            value = value.round()
        return value.clip(low, high).astype(dtype).reshape(raw.shape[:-1] + space.shape)

    return decode


def _build_discrete_decoder(space: Any, columns: slice) -> Decoder:
    start = np.reshape(getattr(space, "start", 0), (1, -1))

    def decode(raw: Float[AnyArray, "*batch action"]) -> Int[AnyArray, "..."]:
        dtype = _get_supported_dtype(space, raw)
        value = raw.reshape(-1, raw.shape[-1])[:, columns].astype(dtype) + start
        # [()] converts a 0-d array to the NumPy scalar that Discrete environments expect.
        return value.astype(dtype).reshape(raw.shape[:-1] + space.shape)[()]

    return decode


def _get_supported_dtype(space: Any, raw: AnyArray) -> np.dtype:
    """Return the dtype of `space` in the array library of `raw`. JAX has no 64-bit types by default."""
    if isinstance(raw, np.ndarray):
        return space.dtype
    return raw.__array_namespace__().asarray(np.zeros(0, space.dtype)).dtype
