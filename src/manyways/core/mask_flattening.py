"""Conversion of the common forms of an action mask to one flag for each option of each choice."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool

from manyways.core.errors import InputError
from manyways.core.observation_validation import format_value, to_numeric_array
from manyways.core.space_layout import get_option_counts, iterate_leaf_spaces

# Gymnasium's MultiBinary mask has one entry for each bit: 0 or 1 fixes the bit, and 2 leaves it free.
_FREE_BIT = 2


def flatten_mask(space: Any, mask: Any, option_count: int, path: str = "action_mask") -> Bool[np.ndarray, " options"]:
    """Flatten a mask that is flat already, or has any form that `space.sample` takes. None allows every option."""
    if mask is None or not option_count:
        return np.ones(option_count, bool)
    if (children := _list_child_masks(space, mask, path)) is not None:
        parts = [flatten_mask(child, part, _count_options(child), f"{path}[{key!r}]") for key, child, part in children]
        return np.concatenate(parts)
    flags = to_numeric_array(mask)
    if flags is None:
        raise InputError(f"{path} is {format_value(mask)}; expected {option_count} flags, for {space}.")
    flags = flags.ravel()
    is_bit_mask = isinstance(space, spaces.MultiBinary) and flags.dtype != bool and 2 * flags.size == option_count
    if is_bit_mask and np.isin(flags, (0, 1, _FREE_BIT)).all():
        return np.stack([flags != 1, flags != 0], -1).ravel()
    if flags.size != option_count:
        raise InputError(f"{path} has {flags.size} entries for {option_count} actions, in {space}.")
    is_legal = flags.astype(bool)
    if flags.dtype != bool and (is_legal != flags).any():
        raise InputError(f"{path} has the value {flags[is_legal != flags][0]}; expected 1 (legal) or 0 (illegal).")
    return is_legal


def _list_child_masks(space: Any, mask: Any, path: str) -> list[tuple[str | int, Any, Any]] | None:
    """Return the key, space and mask of each part of a nested mask, or None if `mask` is flat."""
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        if unknown_keys := [key for key in mask if key not in space.spaces]:
            raise InputError(f"{path} has the key {unknown_keys[0]!r}; the action space has {list(space)}.")
        return [(key, child, mask.get(key)) for key, child in space.items()]
    is_nested = isinstance(mask, tuple | list) and not all(map(np.isscalar, mask))
    if not is_nested or not isinstance(space, spaces.Tuple | spaces.MultiDiscrete):
        return None
    children = list(space) if isinstance(space, spaces.Tuple) else list(map(_make_choice_space, space.nvec))
    if len(mask) != len(children):
        raise InputError(f"{path} has {len(mask)} parts; expected {len(children)}, for {space}.")
    return list(zip(range(len(mask)), children, mask, strict=True))


def _make_choice_space(option_counts: np.ndarray) -> spaces.Space:
    return spaces.MultiDiscrete(option_counts) if option_counts.ndim else spaces.Discrete(int(option_counts))


def _count_options(space: spaces.Space) -> int:
    return sum(sum(get_option_counts(part)) for _, part in iterate_leaf_spaces(space))
