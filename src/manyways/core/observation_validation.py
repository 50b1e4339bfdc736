"""Validation of observations on the host. No value is changed to fit its space, except in a final observation."""

import math
import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Shaped

from manyways.core.errors import InputError
from manyways.core.space_layout import KeyPath, is_image_space

NUMERIC_KINDS = "biuf"  # NumPy's dtype kinds of bool, int, unsigned int and float
_MAX_PIXEL = 255

# Marks the final observations of episodes, which the policy never acts on.
IsFinal = bool | Bool[np.ndarray, " batch"]


def format_value(value: object) -> str:
    """Return a short, one-line description of `value` for an error message."""
    if isinstance(value, np.ndarray) and value.size > 1:
        return f"a {value.dtype} array of shape {value.shape}"
    return " ".join(reprlib.repr(value.tolist() if isinstance(value, np.ndarray | np.generic) else value).split())


def to_numeric_array(values: object) -> Shaped[np.ndarray, "..."] | None:
    """Return `values` as an array, or None if it is ragged or has an entry that is not a real number."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in NUMERIC_KINDS else None


def get_leaf(obs: Any, keys: KeyPath) -> Any:
    for depth, key in enumerate(keys):
        try:
            obs = obs[key]
        except (LookupError, TypeError):
            raise InputError(
                f"{format_key_path(keys[:depth])} is {format_value(obs)}; its space requires the entry {key!r}."
            ) from None
    return obs


def validate_leaf(
    values: Sequence[Any] | np.ndarray, keys: KeyPath, space: Any, is_final: IsFinal
) -> Shaped[np.ndarray, "batch entries"]:
    """Stack the `values` of one leaf space. Raise InputError for a value that flattening would change.

    The bounds of a Box are not enforced, because the policy does not depend on them.
    """
    array = to_numeric_array(values)
    if array is None or array.shape[1:] != space.shape:
        array = np.array([_validate_shape(value, keys, space) for value in values])
    array = array.reshape(len(values), math.prod(space.shape))
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        start = np.ravel(space.start)
        stop = start + np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec)
        _check_integer_range(array, start, stop, keys, space, is_final)
    elif array.dtype != np.uint8 and is_image_space(space):
        _check_integer_range(array, 0, _MAX_PIXEL + 1, keys, space, is_final)
        return array.clip(0, _MAX_PIXEL)
    return array


def has_compatible_shape(shape: tuple[int, ...], declared_shape: tuple[int, ...]) -> bool:
    """Accept the declared shape, up to axes of size 1, or its flattening. A transposed array would be scrambled."""
    squeezed_shape, squeezed_declared_shape = ([size for size in axes if size != 1] for axes in (shape, declared_shape))
    return squeezed_shape in (squeezed_declared_shape, [math.prod(declared_shape)])


def _validate_shape(value: object, keys: KeyPath, space: Any) -> Shaped[np.ndarray, " entries"]:
    array = to_numeric_array(value)
    if array is not None and has_compatible_shape(array.shape, space.shape):
        return array.ravel()
    raise InputError(
        f"{format_key_path(keys)} is {format_value(value)}; expected numbers of shape {space.shape}, for {space}."
    )


def _check_integer_range(
    array: Shaped[np.ndarray, "batch entries"],
    start: int | np.ndarray,
    stop: int | np.ndarray,
    keys: KeyPath,
    space: spaces.Space,
    is_final: IsFinal,
) -> None:
    is_invalid = ((array < start) | (array >= stop)) & ~np.reshape(is_final, (-1, 1))
    if array.dtype.kind == "f":
        is_invalid |= (array != array.round()) | np.isinf(array)
    if is_invalid.any():
        raise InputError(
            f"{format_key_path(keys)} has the value {array[is_invalid][0]}, which is outside {space}. "
            "Correct the value or the space."
        )


def format_key_path(keys: KeyPath) -> str:
    return "observation" + "".join(f"[{key!r}]" for key in keys)
