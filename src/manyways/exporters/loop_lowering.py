"""Lowering of a graph to loops, for a batch of one. Integers and flags are held as floats."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from manyways.exporters.graph import INPUT, Tensor, Value, sort_topologically
from manyways.exporters.loop_program import Loop, View

_COPY = "{0} = {1};"
_ELEMENTWISE_EXPRESSIONS = {
    "Abs": "{abs}({1})",
    "Add": "{1} + {2}",
    "And": "{1} * {2}",
    "Cos": "{cos}({1})",
    "Div": "{1} / {2}",
    "Equal": "{1} == {2} ? 1.0f : 0.0f",
    "Exp": "{exp}({1})",
    "Log": "{log}({1})",
    "Max": "{1} > {2} ? {1} : {2}",
    "Min": "{1} < {2} ? {1} : {2}",
    "Mul": "{1} * {2}",
    "Neg": "-{1}",
    "Round": "{round}({1})",
    "Sqrt": "{sqrt}({1})",
    "Sub": "{1} - {2}",
    "Where": "{1} != 0.0f ? {2} : {3}",
}
# libm's tanhf would take most of an action's time. The templates define a rational function that vectorizes, and
# that is within 4e-7 of tanh up to this magnitude, beyond which tanh is within 1e-7 of 1.
_MAX_TANH_ARGUMENT = 8.5
_MAX_PRODUCT_TERMS = 8  # added in one pass over a matrix product, which saves loads and stores


def lower_to_loops(outputs: Mapping[str, Tensor]) -> list[Loop]:
    """Return loops that write each of `outputs` to the parameter of that name, after all inputs have been read."""
    lowering = _Lowering()
    for tensor in sort_topologically(outputs.values()):
        lowering.add_tensor(tensor)
    for name, tensor in outputs.items():
        result = lowering.get_view(tensor)
        lowering.add_loop(_COPY, View.create(result.shape, name), result)
    return lowering.loops


class _Lowering:
    def __init__(self) -> None:
        self.loops: list[Loop] = []
        self._views: dict[Tensor, View] = {}

    def get_view(self, value: Value) -> View:
        return self._views[value] if isinstance(value, Tensor) else View.from_constant(value)

    def add_tensor(self, tensor: Tensor) -> None:
        shape = tuple(size if isinstance(size, int) else 1 for size in tensor.shape)
        self._views[tensor] = self._lower_tensor(tensor, shape)

    def add_loop(self, statement: str, target: View, *operands: View) -> View:
        self.loops.append(Loop(statement, target.shape, (target, *operands)))
        return target

    def _lower_tensor(self, tensor: Tensor, shape: tuple[int, ...]) -> View:
        attributes = tensor.attributes
        if tensor.op_type == INPUT:
            parameter = View.create(shape, attributes["name"])
            return self._map("{1} ? 1.0f : 0.0f", shape, parameter) if attributes["dtype"].kind == "b" else parameter
        views = [self.get_view(operand) for operand in tensor.operands]
        if tensor.op_type in _ELEMENTWISE_EXPRESSIONS:
            return self._map(_ELEMENTWISE_EXPRESSIONS[tensor.op_type], shape, *views)
        operand = views[0]
        match tensor.op_type, tensor.operands[1:]:
            case "Cast", _ if attributes["to"].kind == "f":
                return operand
            case "Cast", _ if attributes["to"].kind in "iu":
                return self._map("{trunc}({1})", shape, operand)
            case "Clip", _:
                return self._clip(*views)
            case "Tanh", _:
                bounds = View.from_constant(-_MAX_TANH_ARGUMENT), View.from_constant(_MAX_TANH_ARGUMENT)
                return self._map("{tanh}({1})", shape, self._clip(operand, *bounds))
            case "Expand", _:
                return operand.broadcast_to(shape)
            case "Reshape", _:
                return self._reshape(operand, shape)
            case "Transpose", _:
                return operand.transpose(attributes["perm"])
            case "Slice", [np.ndarray() as starts, _, np.ndarray() as axes]:
                for axis, start in zip(axes.tolist(), starts.tolist(), strict=True):
                    operand = operand.slice_axis(axis, start, shape[axis])
                return operand
            case "Concat", _:
                return self._concatenate(views, shape, attributes["axis"])
            case "Pad", [np.ndarray() as pads, _]:
                return self._pad(operand, shape, pads[: len(shape)].tolist(), views[2])
            case "Gather", [np.ndarray() as indices]:
                return self._gather(operand, indices.ravel().tolist(), attributes["axis"]).reshape(shape)
            case "ReduceSum", [np.ndarray() as axes]:
                total = self._create_zeros([1 if axis in axes else size for axis, size in enumerate(operand.shape)])
                self.loops.append(Loop("{0} += {1};", operand.shape, (total, operand)))
                return total.reshape(shape)
            case "ArgMax", _:
                return self._find_argmax(operand, attributes["axis"]).reshape(shape)
            case "MatMul", _:
                return self._multiply_matrices(*views).reshape(shape)
        raise NotImplementedError(f"The source exporter has no rule for the operator {tensor.op_type!r}.")

    def _map(self, expression: str, shape: Sequence[int], *operands: View) -> View:
        return self.add_loop(f"{{0}} = {expression};", View.create(shape), *operands)

    def _create_zeros(self, shape: Sequence[int]) -> View:
        return self._map("0.0f", shape)

    def _clip(self, operand: View, low: View, high: View) -> View:
        # Two loops, because GCC does not vectorize nested conditions on floats.
        raised = self._map(_ELEMENTWISE_EXPRESSIONS["Max"], operand.shape, low, operand)
        return self._map(_ELEMENTWISE_EXPRESSIONS["Min"], operand.shape, high, raised)

    def _reshape(self, operand: View, shape: Sequence[int]) -> View:
        contiguous = operand if operand.is_contiguous else self._map("{1}", operand.shape, operand)
        return contiguous.reshape(shape)

    def _concatenate(self, parts: Sequence[View], shape: Sequence[int], axis: int) -> View:
        result = View.create(shape)
        start = 0
        for part in parts:
            self.add_loop(_COPY, result.slice_axis(axis, start, part.shape[axis]), part)
            start += part.shape[axis]
        return result

    def _pad(self, operand: View, shape: Sequence[int], starts: Sequence[int], fill_value: View) -> View:
        if operand.shape == shape:
            return operand
        result = self._map("{1}", shape, fill_value)
        interior = result
        for axis, start in enumerate(starts):
            interior = interior.slice_axis(axis, start, operand.shape[axis])
        self.add_loop(_COPY, interior, operand)
        return result

    def _gather(self, operand: View, indices: Sequence[int], axis: int) -> View:
        result = View.create((*operand.shape[:axis], len(indices), *operand.shape[axis + 1 :]))
        for start, length, step in _find_index_runs(indices):
            source = operand.slice_axis(axis, indices[start], length if step else 1)
            self.add_loop(_COPY, result.slice_axis(axis, start, length), source)
        return result

    def _find_argmax(self, operand: View, axis: int) -> View:
        first = operand.slice_axis(axis, 0, 1)
        best_value = self._map("{1}", first.shape, first)
        best_index = self._create_zeros(first.shape)
        trailing_shape = (1,) * (len(operand.shape) - axis - 1)
        indices = View.from_constant(np.arange(operand.shape[axis]).reshape(-1, *trailing_shape))
        statement = "if ({2} > {1}) {{ {0} = {3}; {1} = {2}; }}"
        self.loops.append(Loop(statement, operand.shape, (best_index, best_value, operand, indices), written_count=2))
        return best_index

    def _multiply_matrices(self, left: View, right: View) -> View:
        """The innermost loop runs along a row of `right`, so it vectorizes without reordering any sum."""
        inner_size, column_count = right.shape
        row_count = math.prod(left.shape[:-1])
        term_count = math.gcd(inner_size, _MAX_PRODUCT_TERMS)
        block_count = inner_size // term_count
        left = self._reshape(left, (row_count, block_count, term_count))
        right = self._reshape(right, (block_count, term_count * column_count))
        product = self._create_zeros((row_count, 1, column_count))
        views = [product]
        terms = []
        for index in range(term_count):
            terms.append(f"{{{len(views)}}} * {{{len(views) + 1}}}")
            views += [left.slice_axis(2, index, 1), right.slice_axis(1, index * column_count, column_count)]
        self.loops.append(Loop(f"{{0}} += {' + '.join(terms)};", (row_count, block_count, column_count), tuple(views)))
        return product


def _find_index_runs(indices: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Split `indices` into runs that repeat (step 0) or count up (step 1). Yield each run's start, length and step."""
    start = 0
    while start < len(indices):
        end = start + 1
        step = int(end < len(indices) and indices[end] == indices[start] + 1)
        while end < len(indices) and indices[end] == indices[end - 1] + step:
            end += 1
        yield start, end - start, step
        start = end
