"""A program of loops over float arrays, in the syntax that C and C# share, and the layout of its workspace."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from jaxtyping import Float32


@dataclass(frozen=True, eq=False)
class Buffer:
    """A function's parameter if it has a `name`, a constant if it has `values`, and otherwise a temporary."""

    size: int
    name: str | None = None
    values: Float32[np.ndarray, " size"] | None = None

    @property
    def is_temporary(self) -> bool:
        return self.name is None and self.values is None


@dataclass(frozen=True)
class View:
    """The element at index i is buffer[offset + sum(i * strides)]."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @classmethod
    def create(cls, shape: Sequence[int], name: str | None = None) -> Self:
        """Return a row-major view of a new buffer."""
        return cls(Buffer(math.prod(shape), name), tuple(shape), _get_row_major_strides(shape))

    @classmethod
    def from_constant(cls, values: np.ndarray | float) -> Self:
        with np.errstate(over="ignore"):
            array = np.asarray(values, np.float32)
        return cls(Buffer(array.size, values=array.ravel()), array.shape, _get_row_major_strides(array.shape))

    @property
    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, _get_row_major_strides(self.shape), strict=True)
        return all(size == 1 or stride == expected for size, stride, expected in axes)

    def reshape(self, shape: Sequence[int]) -> Self:
        assert self.is_contiguous and math.prod(shape) == math.prod(self.shape)
        return replace(self, shape=tuple(shape), strides=_get_row_major_strides(shape))

    def transpose(self, axes: Sequence[int]) -> Self:
        shape = tuple(self.shape[axis] for axis in axes)
        return replace(self, shape=shape, strides=tuple(self.strides[axis] for axis in axes))

    def slice_axis(self, axis: int, start: int, size: int) -> Self:
        shape = (*self.shape[:axis], size, *self.shape[axis + 1 :])
        return replace(self, shape=shape, offset=self.offset + start * self.strides[axis])

    def broadcast_to(self, shape: Sequence[int]) -> Self:
        strides = [0 if size == 1 else stride for size, stride in zip(self.shape, self.strides, strict=True)]
        return replace(self, shape=tuple(shape), strides=(0,) * (len(shape) - len(strides)) + tuple(strides))


@dataclass(frozen=True)
class Loop:
    """Runs `statement` at each index of `shape`. In it, {n} is the element of `views[n]` and {exp} is a function."""

    statement: str
    shape: tuple[int, ...]
    views: tuple[View, ...]
    written_count: int = 1  # the statement assigns to this many of the first views

    def merge_axes(self) -> list[tuple[int, list[int]]]:
        """Return the trip count and each view's stride for each nesting level, with as few levels as possible."""
        views = [view.broadcast_to(self.shape) for view in self.views]
        levels: list[tuple[int, list[int]]] = []
        for axis, size in enumerate(self.shape):
            if size == 1:
                continue
            strides = [view.strides[axis] for view in views]
            is_mergeable = levels and levels[-1][1] == [stride * size for stride in strides]
            outer_size = levels.pop()[0] if is_mergeable else 1
            levels.append((outer_size * size, strides))
        return levels


def allocate_workspace(loops: Sequence[Loop]) -> tuple[dict[Buffer, int], int]:
    """Return each temporary's offset in one array, and that array's size. Space is reused after its last use."""
    last_uses = dict(_iterate_temporary_uses(loops))
    offsets: dict[Buffer, int] = {}
    live_buffers: list[Buffer] = []
    for buffer, loop_index in _iterate_temporary_uses(loops):
        if buffer in offsets:
            continue
        live_buffers = sorted((live for live in live_buffers if last_uses[live] >= loop_index), key=offsets.__getitem__)
        offset = 0
        for live in live_buffers:
            if offset + buffer.size <= offsets[live]:
                break
            offset = offsets[live] + live.size
        offsets[buffer] = offset
        live_buffers.append(buffer)
    return offsets, max((offset + buffer.size for buffer, offset in offsets.items()), default=1)


def _iterate_temporary_uses(loops: Sequence[Loop]) -> Iterator[tuple[Buffer, int]]:
    for loop_index, loop in enumerate(loops):
        yield from ((view.buffer, loop_index) for view in loop.views if view.buffer.is_temporary)


def _get_row_major_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
