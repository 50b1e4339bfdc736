"""Tracing of a JAX function, and lazy translation of its jaxpr to a graph with constant folding."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Var

from manyways.exporters.graph import (
    INPUT,
    Dimension,
    Graph,
    Tensor,
    Value,
    create_node,
    expand_value,
    reshape_value,
    to_int64_array,
)
from manyways.exporters.interface import ExportFunction

# Calling it creates the nodes that compute the value.
LazyValue: TypeAlias = Callable[[], Value]

_ELEMENTWISE_OP_TYPES = {
    "abs": "Abs",
    "add": "Add",
    "and": "And",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "exp": "Exp",
    "gt": "Greater",
    "log": "Log",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "round": "Round",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}
_RIGHT_IDENTITY_ELEMENTS = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_IDENTITY_PRIMITIVES = ("optimization_barrier", "stop_gradient", "copy")


def trace_graph(function: ExportFunction, example_inputs: Mapping[str, np.ndarray]) -> Graph:
    """Trace `function` with a symbolic batch size. The graph's outputs are float32 or int64."""
    (batch,) = jax.export.symbolic_shape("batch")
    input_structs = OrderedDict(
        (name, jax.ShapeDtypeStruct((batch, *values.shape[1:]), values.dtype))
        for name, values in example_inputs.items()
    )
    jaxpr, output_structs = jax.make_jaxpr(function, return_shape=True)(input_structs)
    inputs = {
        name: create_node(INPUT, [], struct.shape, name=name, dtype=struct.dtype)
        for name, struct in input_structs.items()
    }
    lazy_outputs = _translate_jaxpr(jaxpr, [functools.partial(inputs.__getitem__, name) for name in inputs])
    outputs = {}
    dtypes: dict[str, np.dtype] = {}
    for (name, struct), lazy_output in zip(output_structs.items(), lazy_outputs, strict=True):
        dtypes[name] = np.dtype(np.float32 if struct.dtype.kind == "f" else np.int64)
        outputs[name] = create_node("Cast", [expand_value(lazy_output(), struct.shape)], struct.shape, to=dtypes[name])
    return Graph(inputs, outputs, dtypes)


def _translate_jaxpr(closed_jaxpr: ClosedJaxpr, arguments: Sequence[LazyValue]) -> list[LazyValue]:
    """Return a lazy value for each output of `closed_jaxpr`."""
    jaxpr: Any = getattr(closed_jaxpr, "jaxpr", closed_jaxpr)
    bindings: dict[Var, LazyValue] = dict(zip(jaxpr.invars, arguments, strict=True))
    for variable, constant in zip(jaxpr.constvars, closed_jaxpr.consts, strict=True):
        bindings[variable] = functools.partial(np.asarray, constant)

    def read_variable(variable: Var | Literal) -> LazyValue:
        if isinstance(variable, Literal):
            return functools.partial(np.asarray, variable.val, _get_array_type(variable).dtype)
        return bindings[variable]

    for equation in jaxpr.eqns:
        inputs = [read_variable(variable) for variable in equation.invars]
        if inner_jaxpr := equation.params.get("jaxpr") or equation.params.get("call_jaxpr"):
            outputs = _translate_jaxpr(inner_jaxpr, inputs)
        elif equation.primitive.name in _IDENTITY_PRIMITIVES:
            outputs = inputs
        else:
            outputs = [
                functools.cache(functools.partial(_translate_equation, equation, inputs, output_index))
                for output_index in range(len(equation.outvars))
            ]
        bindings |= dict(zip(equation.outvars, outputs, strict=True))
    return [read_variable(variable) for variable in jaxpr.outvars]


def _get_array_type(variable: Var | Literal) -> ShapedArray:
    assert isinstance(variable.aval, ShapedArray)
    return variable.aval


def _translate_equation(equation: JaxprEqn, lazy_inputs: list[LazyValue], output_index: int) -> Value:
    name = equation.primitive.name
    result = _get_array_type(equation.outvars[output_index])
    if any(isinstance(size, int) and size == 0 for size in result.shape):
        return np.zeros([size if isinstance(size, int) else 1 for size in result.shape], result.dtype)
    inputs = [lazy_input() for lazy_input in lazy_inputs]
    shapes = [_get_array_type(variable).shape for variable in equation.invars]
    has_static_shapes = all(isinstance(size, int) for shape in (*shapes, result.shape) for size in shape)
    arrays = [value for value in inputs if isinstance(value, np.ndarray)]
    if has_static_shapes and len(arrays) == len(inputs):
        constants = [np.broadcast_to(array, shape) for array, shape in zip(arrays, shapes, strict=True)]
        folded = equation.primitive.bind(*constants, **equation.params)
        return np.asarray(folded[output_index] if equation.primitive.multiple_results else folded)
    if name == "broadcast_in_dim":
        sizes = dict(zip(equation.params["broadcast_dimensions"], inputs[0].shape, strict=True))
        return reshape_value(inputs[0], [sizes.get(axis, 1) for axis in range(result.ndim)])
    if name in _ELEMENTWISE_OP_TYPES or name in ("select_n", "convert_element_type"):
        return _translate_elementwise(name, inputs, result)
    if name == "gather":
        return _translate_gather(expand_value(inputs[0], shapes[0]), inputs[1], equation.params, result)
    expanded = [expand_value(value, shape) for value, shape in zip(inputs, shapes, strict=True) if 0 not in value.shape]
    return _translate_structural(name, expanded, equation.params, result.shape, output_index)


def _translate_elementwise(name: str, inputs: list[Value], result: ShapedArray) -> Value:
    # An axis that every input broadcasts stays deferred.
    shape = [
        size if any(value.shape and value.shape[axis] != 1 for value in inputs) else 1
        for axis, size in enumerate(result.shape)
    ]
    if name == "convert_element_type":
        return create_node("Cast", inputs, shape, to=result.dtype)
    if name == "select_n":
        condition, if_false, if_true = inputs
        return create_node("Where", [condition, if_true, if_false], shape)
    if name in _RIGHT_IDENTITY_ELEMENTS:
        left, right = inputs
        if left.shape and isinstance(right, np.ndarray) and (right == _RIGHT_IDENTITY_ELEMENTS[name]).all():
            return left
    return create_node(_ELEMENTWISE_OP_TYPES[name], inputs, shape)


def _translate_structural(
    name: str,
    inputs: list[Value],
    params: Mapping[str, Any],
    shape: tuple[Dimension, ...],
    output_index: int,
) -> Value:
    operand = inputs[0]

    def add_slice(starts: Sequence[Dimension], ends: Sequence[Dimension]) -> Value:
        axes = [axis for axis, size in enumerate(shape) if size != operand.shape[axis]]
        if not axes:
            return operand
        bounds = [to_int64_array(bound[axis] for axis in axes) for bound in (starts, ends)]
        return create_node("Slice", [operand, *bounds, to_int64_array(axes)], shape)

    match name:
        case "reshape" | "squeeze":
            return reshape_value(operand, shape)
        case "transpose":
            return create_node("Transpose", inputs, shape, perm=params["permutation"])
        case "slice":
            return add_slice(params["start_indices"], params["limit_indices"])
        case "split":
            starts = [0] * len(shape)
            starts[params["axis"]] = int(sum(params["sizes"][:output_index]))
            return add_slice(starts, [start + size for start, size in zip(starts, shape, strict=True)])
        case "concatenate":
            return create_node("Concat", inputs, shape, axis=params["dimension"]) if len(inputs) > 1 else operand
        case "pad":
            before, after, _ = zip(*params["padding_config"], strict=True)
            return create_node("Pad", [operand, to_int64_array(before + after), inputs[1]], shape)
        case "reduce_sum":
            return create_node("ReduceSum", [operand, to_int64_array(params["axes"])], shape, keepdims=0)
        case "reduce_max":
            return create_node("ReduceMax", inputs, shape, axes=params["axes"], keepdims=0)
        case "argmax":
            return create_node("ArgMax", inputs, shape, axis=params["axes"][0], keepdims=0)
        case "dot_general" if params["dimension_numbers"] == (((len(operand.shape) - 1,), (0,)), ((), ())):
            return create_node("MatMul", inputs, shape)
    raise NotImplementedError(f"The exporter has no rule for the JAX primitive {name!r}.")


def _translate_gather(operand: Value, indices: Value, params: Mapping[str, Any], result: ShapedArray) -> Tensor:
    """Translate operand[..., indices] or operand[..., start:end], the only gathers that policies use."""
    dimension_numbers = params["dimension_numbers"]
    (axis,) = dimension_numbers.start_index_map
    assert isinstance(indices, np.ndarray)
    if dimension_numbers.collapsed_slice_dims:
        return create_node("Gather", [operand, indices[..., 0].astype(np.int64)], result.shape, axis=axis)
    bounds = [to_int64_array(indices), to_int64_array(indices + result.shape[axis])]
    return create_node("Slice", [operand, *bounds, to_int64_array([axis])], result.shape)
