"""The computation graph that every format is generated from. Operators have ONNX's names and semantics."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from jaxtyping import Int64

# An int, or JAX's symbolic dimension (which has no public type) for the batch size.
Dimension: TypeAlias = Any

INPUT = "Input"  # the operator of a graph input, whose attributes are its `name` and `dtype`


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """The result of one operator. Broadcasts are deferred, so a size in `shape` may still be 1."""

    op_type: str
    operands: tuple["Value", ...]
    shape: tuple[Dimension, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)


Value: TypeAlias = Tensor | np.ndarray


@dataclass(frozen=True)
class Graph:
    """The first axis of each input and output is the batch. Each output has a `dtype` in `output_dtypes`."""

    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]
    output_dtypes: Mapping[str, np.dtype]


def create_node(op_type: str, operands: Sequence[Value], shape: Sequence[Dimension], **attributes: Any) -> Tensor:
    """Create a node, fused with its producer if possible. At batch size 1, onnxruntime's latency is per node."""
    match op_type, operands:
        case "Min", [np.ndarray(size=1) as high, Tensor(op_type="Max", operands=[np.ndarray(size=1) as low, value])]:
            return create_node("Clip", [value, low.reshape(()), high.reshape(())], shape)
        case "Add", [minuend, Tensor(op_type="Neg", operands=[subtrahend])]:
            return create_node("Sub", [minuend, subtrahend], shape)
        case "Reshape", [Tensor(op_type="Reshape", operands=[value, _]), target_shape]:
            return create_node("Reshape", [value, target_shape], shape)
        case "Cast", [Tensor(op_type="Reshape", operands=[value, target_shape])]:
            cast_value = create_node("Cast", [value], value.shape, **attributes)
            return create_node("Reshape", [cast_value, target_shape], shape)
        case "Cast", [Tensor(op_type="Cast", operands=[Tensor(op_type="ArgMax") as indices])]:
            return create_node("Cast", [indices], shape, **attributes)
    return Tensor(op_type, tuple(operands), tuple(shape), attributes)


def reshape_value(value: Value, shape: Sequence[Dimension]) -> Value:
    if tuple(shape) == value.shape:
        return value
    if isinstance(value, np.ndarray):
        return value.reshape(shape)
    target_shape = to_int64_array(size if isinstance(size, int) else -1 for size in shape)
    return create_node("Reshape", [value, target_shape], shape)


def expand_value(value: Value, shape: Sequence[Dimension]) -> Value:
    """Materialize a deferred broadcast. Unlike ONNX's, this Expand has no operand for the target shape."""
    return value if tuple(shape) == value.shape else create_node("Expand", [value], shape)


def sort_topologically(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Return `outputs` and the tensors that they depend on, each after its operands."""
    visited: dict[Tensor, None] = {}

    def visit(value: Value) -> None:
        if isinstance(value, Tensor) and value not in visited:
            for operand in value.operands:
                visit(operand)
            visited[value] = None

    for output in outputs:
        visit(output)
    return list(visited)


def to_int64_array(values: Iterable[int]) -> Int64[np.ndarray, " size"]:
    return np.array(list(values), np.int64)
