"""Indexing of nested arrays without JAX, which environment worker processes must not import."""

from collections.abc import Mapping
from typing import Any

import numpy as np

Index = int | slice | np.ndarray | tuple[int | slice, ...]


def index_nested(value: Any, index: Index) -> Any:
    """Return `value` with `[index]` applied to every array in its nested dicts and tuples."""
    if isinstance(value, Mapping):
        return {key: index_nested(child, index) for key, child in value.items()}
    if isinstance(value, tuple):
        return tuple(index_nested(child, index) for child in value)
    return value[index]
