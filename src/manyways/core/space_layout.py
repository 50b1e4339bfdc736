"""The base class of the layouts that map Gymnasium spaces to flat arrays."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeAlias

import numpy as np
from gymnasium import spaces
from jaxtyping import Bool, Shaped

from manyways.core.errors import InputError
from manyways.core.space_serialization import MAX_FLAT_SIZE, space_from_json, space_to_json
from manyways.numerics.array_types import AnyArray

KeyPath: TypeAlias = tuple[str | int, ...]


@dataclass(frozen=True)
class Layout:
    """A space stored as JSON text, so that it can be hashed, compared and saved."""

    text: str

    @classmethod
    def from_space(cls, space: spaces.Space, name: str) -> Self:
        """Validate `space` and return its layout. `name` identifies it in error messages."""
        schema = space_to_json(space, f"The {name}")
        size = spaces.flatdim(space)
        if not 0 < size <= MAX_FLAT_SIZE:
            raise InputError(f"The {name} flattens to {size:,} numbers; expected 1 to {MAX_FLAT_SIZE:,}.")
        return cls(json.dumps(schema))

    @classmethod
    def from_json(cls, schema: dict[str, Any], name: str) -> Self:
        """Return the layout whose parsed `text` is `schema`, with the same validation as `from_space`."""
        return cls.from_space(space_from_json(schema), name)

    @cached_property
    def space(self) -> spaces.Space:
        return space_from_json(json.loads(self.text))

    @cached_property
    def parts(self) -> list[tuple[str, Any]]:
        """The path and space of each leaf, in flattening order."""
        return [(_format_key_path(keys), part) for keys, part in iterate_leaf_spaces(self.space)]

    @cached_property
    def part_sizes(self) -> list[tuple[str, int]]:
        """The path and flattened size of each leaf."""
        return [(path, spaces.flatdim(part)) for path, part in self.parts]

    def describe_incompatibility(self, other: "Layout") -> str | None:
        """Describe the first difference that prevents one network from using both layouts, or return None.

        The text continues a sentence that begins "The observation" or "The action".
        """
        old_parts = dict(self.parts)
        new_parts = dict(other.parts)
        for path in old_parts | new_parts:
            is_in_both = path in old_parts and path in new_parts
            if is_in_both and _get_signature(old_parts[path]) == _get_signature(new_parts[path]):
                continue
            subject = f"'s {path!r}" if path else ""
            old_space = old_parts.get(path, "absent")
            new_space = new_parts.get(path, "absent")
            return f"{subject} was {old_space} in training, and is now {new_space}"
        if list(old_parts) != list(new_parts):
            return f"'s keys were in the order {list(old_parts)}, and are now {list(new_parts)}"
        return None


def iterate_leaf_spaces(space: spaces.Space, keys: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the key path and space of each leaf of `space`, in flattening order."""
    if isinstance(space, spaces.Dict | spaces.Tuple):
        children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
        for key, child in children:
            yield from iterate_leaf_spaces(child, (*keys, key))
    else:
        yield keys, space


def is_image_space(space: spaces.Space) -> bool:
    return isinstance(space, spaces.Box) and space.dtype == np.uint8 and len(space.shape) == 3


def get_option_counts(space: spaces.Space) -> list[int]:
    """Return the number of options of each discrete choice in a leaf space. A Box has no choices."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return []


def one_hot(
    indices: Shaped[AnyArray, "*batch columns"], option_counts: Sequence[int]
) -> Bool[AnyArray, "*batch options"]:
    """Concatenate the one-hot encodings of the first `len(option_counts)` columns of `indices`."""
    options = np.concatenate([np.arange(count, dtype=np.float32) for count in option_counts])
    columns = np.repeat(np.arange(len(option_counts)), option_counts)
    return indices[..., columns] == options.reshape((1,) * (indices.ndim - 1) + (-1,))


def _format_key_path(keys: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys).removeprefix(".")


def _get_signature(space: spaces.Space) -> tuple[object, ...]:
    """Return the properties of a leaf space that a network depends on. Bounds are not among them."""
    image_shape = space.shape if is_image_space(space) else None
    return spaces.flatdim(space), get_option_counts(space), image_shape
