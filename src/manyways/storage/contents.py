"""A file's contents in memory, as migrations read and return them."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

# The arrays under this key are stored without their trailing rows of zeros.
REPLAY_PREFIX = "learner.replay_buffer.transitions."

# Stacked observations -> (observations, the fields of the frame stack's state or None).
SplitStacked = Callable[[np.ndarray], tuple[Any, Iterable[Any] | None]]


@dataclass(frozen=True)
class FileContents:
    header: dict[str, Any]  # the whole document, for a JSON or TOML file
    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    split_stacked: SplitStacked | None = None  # from the caller: a checkpoint does not store the observation layout
    expected_keys: Collection[str] = ()  # from the caller: the keys of the pytree that it will restore


def pad_rows(array: np.ndarray, row_count: int) -> np.ndarray:
    """Append rows of zeros until `array` has at least `row_count` rows."""
    if len(array) >= row_count:
        return array
    return np.pad(array, [(0, row_count - len(array))] + [(0, 0)] * (array.ndim - 1))
